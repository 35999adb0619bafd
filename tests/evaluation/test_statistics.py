import numpy as np
import pytest
from scipy import stats

from ns4ar_tf.evaluation.statistics import (
    apply_holm_correction,
    compute_confidence_interval,
    compute_paired_difference,
)


def test_confidence_interval_matches_hand_calculation():
    assert compute_confidence_interval(np.array([1, 2, 3])) == pytest.approx(
        4.303 / np.sqrt(3), rel=1e-3
    )


def test_holm_correction_matches_hand_calculation():
    assert apply_holm_correction(np.array([0.04, 0.01, 0.03, 0.9])) == pytest.approx(
        [0.09, 0.04, 0.09, 0.9]
    )


def test_one_seed_is_the_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 1, 50))
    actual, expected = (
        compute_paired_difference(first, second),
        stats.ttest_rel(first[0], second[0]),
    )
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert actual.mean + actual.half_width == pytest.approx(expected.confidence_interval().high)


@pytest.mark.parametrize(("seed_std", "user_std"), [(0.1, 0), (0, 1), (0.1, 1)])
def test_false_positive_rate_is_near_five_percent(seed_std, user_std):
    rng = np.random.default_rng(0)

    def is_significant():
        effects = rng.normal(0, seed_std, (5, 1)) + rng.normal(0, user_std, 200)
        noise = rng.normal(0, 0.3, (5, 200))
        return compute_paired_difference(effects + noise, np.zeros((5, 200))).p_value < 0.05

    assert 0.02 < np.mean([is_significant() for _ in range(600)]) < 0.085


def test_identical_results_have_p_value_one():
    assert compute_paired_difference(np.ones((2, 5)), np.ones((2, 5))).p_value == 1
