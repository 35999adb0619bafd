from itertools import product
from math import exp, log

import numpy as np
import pytest
from scipy.special import expit

from ns4ar_tf.backend import tf
from ns4ar_tf.losses import LOSSES
from ns4ar_tf.losses.rank_bpr import MAX_TRUNCATED_PROBABILITY, compute_hardest_probabilities
from ns4ar_tf.samplers.step import Choice


def compute_loss(name, positive, negatives, weights=None):
    choice = Choice(None, tf.constant([negatives]), weights and tf.constant([weights]))
    return LOSSES.load(name)()(tf.constant([[positive]]), choice).numpy().item()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bpr", (log(1 + exp(0.4)) + log(1 + exp(-1.0))) / 2),
        ("pairwise_hinge", (expit(0.6) - expit(0.2) + 0.1 + 0) / 2),
        ("hinge", 0),  # σ(−0.2) − σ(0.4) + 0.1 is negative
        ("softmax", -log(exp(0.2) / (exp(0.2) + exp(0.6) + exp(-0.8)))),
    ],
)
def test_loss_equals_its_formula(name, expected):
    assert compute_loss(name, 0.2, [0.6, -0.8]) == pytest.approx(expected, rel=1e-5)


def test_the_papers_hinge_sums_inside_the_sigmoid():
    assert compute_loss("hinge", 0.2, [0.6, 0.3]) == pytest.approx(
        (expit(0.9) - expit(0.4) + 0.1) / 2, 1e-5
    )


@pytest.mark.parametrize("name", ["bpr", "rank_bpr", "hinge", "pairwise_hinge"])
def test_extreme_scores_stay_finite(name):
    assert 1 < compute_loss(name, -1e4, [1e4]) <= 2e4


def test_the_softmax_is_exact_at_its_lowest_temperature():
    max_score = 1 / 0.03
    assert compute_loss("softmax", -max_score, [max_score] * 4) == pytest.approx(
        2 * max_score + log(4)
    )
    assert compute_loss("softmax", -max_score, [-max_score] * 4) == pytest.approx(log(5), rel=1e-4)


def test_the_softmax_gradient_equals_cross_entropys():
    scores, weights = tf.constant([[0.2, 0.6, -0.8]]), tf.constant([[2.0, 0.5]])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(scores)
        actual = LOSSES.load("softmax")()(scores[:, :1], Choice(None, scores[:, 1:], weights))
        expected = tf.nn.sparse_softmax_cross_entropy_with_logits([0], scores + np.log([1, 2, 0.5]))
    np.testing.assert_allclose(tape.gradient(actual, scores), tape.gradient(expected, scores), 1e-5)


def enumerate_hardest_probabilities(scores, weights, draw_count):
    """Sums the probability of every sequence of draws, by its highest-scoring item."""
    probabilities = np.zeros(len(scores))
    for draws in product(range(len(scores)), repeat=draw_count):
        hardest = max(draws, key=lambda item: (scores[item], -item))
        probabilities[hardest] += np.prod(weights[list(draws)] / weights.sum())
    return probabilities


@pytest.mark.parametrize("draw_count", [1, 2, 4])
def test_rank_bpr_is_the_expected_bpr_loss_of_the_hardest_draw(draw_count):
    scores = np.float32([[0.6, -0.8, 2.0, 0.6, 0.1], [0.3, 0.9, -1.0, 0.0, 3.0]])  # one tie
    weights = np.float32([[1, 4, 0.1, 2, 3], [2, 1, 5, 1, 0]])  # 0 is a clicked item
    rows, positive = [1, 0, 1], tf.constant([[0.2], [1.0], [-0.5]])
    probabilities = np.float32(
        [
            enumerate_hardest_probabilities(*row, draw_count)
            for row in zip(scores, weights, strict=True)
        ]
    )
    loss_class, negatives = LOSSES.load("rank_bpr"), tf.constant(scores)
    loss = loss_class(loss_class.Settings(hardest_of=draw_count))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs := [positive, negatives])
        actual = loss(positive, Choice(None, negatives, tf.constant(weights), tf.constant(rows)))
        terms = tf.nn.softplus(tf.gather(negatives, rows) - positive)
        expected = tf.reduce_sum(terms * probabilities[rows]) / len(rows)
    np.testing.assert_allclose(actual, expected, 1e-5)
    for tensor in inputs:
        gradients = (tf.convert_to_tensor(tape.gradient(x, tensor)) for x in (actual, expected))
        np.testing.assert_allclose(*gradients, atol=1e-6)


def test_rank_bpr_skips_only_improbable_negatives():
    scores = tf.constant(np.random.default_rng(0).permutation(64)[None], tf.float32)
    indices, probabilities = compute_hardest_probabilities(scores, tf.ones_like(scores), 64)
    # (58/64)^64 is above the threshold, and (57/64)^64 below it.
    assert scores.numpy()[0, indices[0]].tolist() == list(range(63, 56, -1))
    assert 0 < 1 - probabilities.numpy().sum() < MAX_TRUNCATED_PROBABILITY


def test_rank_bpr_is_zero_for_a_pool_of_clicked_items():
    assert compute_loss("rank_bpr", 0.2, [0.6, 0.3], [0.0, 0.0]) == 0
