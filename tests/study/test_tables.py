"""The flags and paired tests of a table, on synthetic results."""

import numpy as np
import pytest

from ns4ar_tf.study.convergence_checks import compute_flags
from ns4ar_tf.study.tables import make_tables

CONVERGED_CURVE = [0.2, 0.3, 0.3, 0.3]


def make_baseline_result(name, valid, recalls):
    labels = {"data": "d", "encoder": "none", "sampler": name, "seed": 0, "seconds": 1}
    metrics = {"valid": {"recall@20": valid}, "test": {"recall@20": np.mean(recalls)}}
    return labels | metrics | {"user_recalls": np.array(recalls)}


def make_trained_result(
    name, valid=0.3, recalls=(0.3,) * 3, curve=CONVERGED_CURVE, seed=0, **settings
):
    settings = {"sampler": name, "epochs": 6, "patience": 2} | settings
    training = {"curve": np.array(curve), "best_epoch": np.argmax(curve) + 1, "settings": settings}
    training["scores"] = training["curve"]
    return make_baseline_result(name, valid, recalls) | training | {"encoder": "e", "seed": seed}


def get_test_cells(*results, reference=None):
    (table,) = make_tables(list(results), reference)
    return {row[0]: row[-2:] for row in table.rows}


@pytest.mark.parametrize(
    ("run", "flags"),
    [
        ({}, []),
        ({"curve": [0.1, 0.2, 0.3, 0.4, 0.4, 0.41]}, ["not converged"]),
        ({"curve": [0.1, 0.2, 0.3, 0.4, 0.4, 0.4004]}, []),
        ({"curve": [0.2, 0.4, 0.3, 0.3, 0.3, 0.3], "patience": 99}, []),
        ({"curve": [0.3], "epochs": 1}, ["not converged"]),
        ({"curve": [0.3, 0.25, 0.2]}, ["peaked at epoch 1"]),
        ({"curve": [0.2, 0.3, 0.2, 0.1]}, ["collapsed"]),
        ({"curve": [0.001, 0.009, 0.009], "valid": 0.1}, ["collapsed", "below most-popular"]),
        ({"valid": 0.09}, ["below most-popular"]),
        ({"recalls": [0.05]}, ["below most-popular"]),
    ],
)
def test_flags_follow_the_learning_curve_and_the_baseline(run, flags):
    assert (
        compute_flags(
            [make_trained_result("dns", **run)], make_baseline_result("most-popular", 0.1, [0.1])
        )
        == flags
    )


def test_one_failed_seed_flags_the_row():
    assert compute_flags(
        [make_trained_result("dns"), make_trained_result("dns", curve=[0.3, 0.2])], None
    ) == ["peaked at epoch 1"]


def test_the_best_baseline_is_the_unflagged_sampler_that_validates_best():
    cells = get_test_cells(
        make_trained_result("dns", 0.3, [0.1] * 3),
        make_trained_result("ahns", 0.8, [0.5, 0.6, 0.7], curve=[0.3, 0.2]),
        make_trained_result("mcns", 0.2, [0.8, 0.9, 1.0]),
        make_trained_result("full", 0.9, [0.8, 0.9, 1.0]),
        make_trained_result("ns4ar", 0.9, [0.2, 0.3, 0.4]),
    )
    assert cells["dns"] == ["best baseline", ""] and cells["ahns"] == ["+50.00", "not tested"]
    # The differences 0.1, 0.2 and 0.3 have t = 3.46 on 2 degrees of freedom, so p = 0.074.
    assert cells["ns4ar"] == ["+20.00 ± 24.84", "0.074"]


def test_nothing_is_tested_against_a_flagged_row():
    cells = get_test_cells(
        make_trained_result("dns", 0.3, [0.1] * 3, [0.3, 0.2]),
        make_trained_result("ns4ar", 0.9, [0.2, 0.3, 0.4]),
    )
    assert cells == {"dns": ["best baseline", ""], "ns4ar": ["+20.00", "not tested"]}


def test_an_untrained_reference_pairs_with_every_seed():
    runs = [
        make_trained_result("dns", recalls=np.array([0.2, 0.3, 0.4]) + s / 10, seed=s)
        for s in (1, 2)
    ]
    cells = get_test_cells(*runs, make_baseline_result("ease", 0.1, [0.1] * 3), reference="ease")
    assert cells["ease"] == ["reference", ""] and cells["dns"][0].startswith("+35.00 ± ")
