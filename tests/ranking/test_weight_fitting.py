from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse, special

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.ranking.examples import collect_examples
from ns4ar_tf.ranking.weight_fitting import fit_weights
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch


def make_csr(dense):
    return sparse.csr_array(np.asarray(dense, np.float32))


def draw_clicks(scores, is_excluded):
    probabilities = special.softmax(np.where(is_excluded, -np.inf, scores), axis=1)
    return make_csr(np.random.default_rng(1).multinomial(1, probabilities))


def test_examples_mark_the_padding_of_a_short_candidate_list():
    known, held_out = make_csr([[0, 1, 1, 0]]), make_csr([[0, 0, 0, 1]])
    matrix = make_csr([[0] * 4, [5, 0, 0, 1], [2, 0, 0, 2], [0] * 4])
    retriever = WeightedSumScorer.from_scorers(affinity=ItemToItem(matrix))
    queries = QueryBatch.from_interactions(Interactions.from_matrices(known))
    examples = collect_examples(retriever, {}, queries, held_out, known)
    assert examples.is_candidate.tolist() == [[True, True, False, False]]
    assert examples.is_clicked.tolist() == [[False, True, False, False]]
    assert examples.inputs[0, :2, 0].tolist() == [7, 3]


def test_regression_recovers_the_generating_weights_and_drops_noise(make_random_case):
    case = make_random_case(0, user_count=3000, item_count=150)
    retriever = case.pipeline.retriever
    noise = {
        "noise": PerItem(np.random.default_rng(2).random(150, np.float32)),
        "constant": PerItem(np.ones(150, np.float32)),
    }
    initial = WeightedSumScorer(retriever.signals | noise, {"vectors": 1.0})
    actual = fit_weights(initial, case.queries, draw_clicks(case.scores, case.is_known), case.known)
    assert actual == pytest.approx(retriever.weights, abs=0.12)


def test_a_signal_that_rules_items_out_is_kept(make_random_case):
    case = make_random_case(0, user_count=600, item_count=1000, weights=(0.3, -0.2, 0.2))
    is_shown = (np.random.default_rng(2).random(case.is_known.shape) < 0.1) & ~case.is_known
    queries = QueryBatch.from_interactions(
        Interactions.from_matrices(case.known, make_csr(is_shown))
    )
    retriever = case.pipeline.retriever
    initial = replace(
        retriever, signals=retriever.signals | {"skipped": ItemToItem(source="shown")}
    )
    clicks = draw_clicks(case.scores, case.is_known | is_shown)
    assert fit_weights(initial, queries, clicks, case.known)["skipped"] < -1
