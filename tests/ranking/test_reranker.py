"""The reranking stage against a dense implementation, and its training."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special

from ns4ar_tf.evaluation.metrics import EvaluationSet
from ns4ar_tf.ranking.constraints import CandidateConstraints, Cap
from ns4ar_tf.ranking.examples import collect_examples
from ns4ar_tf.ranking.reranker import NeuralReranker
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.training.reranker import build_network, set_network_weights, train_reranker

ITEM_COUNT, CANDIDATE_COUNT, GROUP_COUNT = 60, 8, 5


def make_csr(dense):
    return sparse.csr_array(np.asarray(dense, np.float32))


def add_random_reranker(case):
    """The case's pipeline with a reranker, and the dense adjustments [users, items] it gives."""
    rng = np.random.default_rng(0)
    feature = rng.standard_normal(ITEM_COUNT, np.float32)
    means, linear, hidden_bias, output = rng.standard_normal((4, 4), np.float32)
    deviations, hidden = np.float32([3, 2, 1, 2]), rng.standard_normal((4, 4), np.float32)
    names = [*case.pipeline.retriever.signals, "feature"]
    arrays = means, deviations, linear, hidden, hidden_bias, output
    reranker = NeuralReranker(
        {"feature": PerItem(feature)}, names, 3, None, *arrays, 1, CANDIDATE_COUNT
    )
    inputs = np.dstack([case.signal_values, np.broadcast_to(feature, case.scores.shape)])
    z = np.clip((inputs - means) / deviations, -5, 5)
    adjustments = z @ linear + np.maximum(z @ hidden + hidden_bias, 0) @ output
    return replace(case.pipeline, reranker=reranker), adjustments


def compute_expected_order(scores, adjustments, is_eligible):
    retrieved = [item for item in np.argsort(-scores) if is_eligible[item]]
    candidates = sorted(retrieved[:CANDIDATE_COUNT], key=lambda i: -scores[i] - adjustments[i])
    return candidates + retrieved[CANDIDATE_COUNT:]


@given(
    user_count=st.sampled_from([1, 7]),
    k=st.sampled_from([3, CANDIDATE_COUNT, 20, ITEM_COUNT]),
    max_per_group=st.sampled_from([None, 1, 3]),
    allowed_share=st.sampled_from([None, 0.1, 0.6]),
)
def test_other_items_follow_the_reranked_candidates_under_every_rule(
    make_random_case, user_count, k, max_per_group, allowed_share
):
    case = make_random_case(k, user_count, ITEM_COUNT)
    pipeline, adjustments = add_random_reranker(case)
    constraints, is_eligible = CandidateConstraints.from_excluded_items(case.known), ~case.is_known
    groups = np.arange(ITEM_COUNT) % GROUP_COUNT
    if max_per_group:
        cap = Cap(make_csr(np.eye(GROUP_COUNT)[groups]), max_per_group)
        constraints = replace(constraints, caps=(cap,))
    if allowed_share:
        is_allowed = np.random.default_rng(0).random(is_eligible.shape) < allowed_share
        constraints = constraints.restrict_candidates(
            make_csr(is_allowed), np.ones(user_count, bool)
        )
        is_eligible &= is_allowed
    lists = pipeline.rank(case.queries, k, constraints)
    for user, (items, scores) in enumerate(zip(*lists, strict=True)):
        order = compute_expected_order(case.scores[user], adjustments[user], is_eligible[user])
        expected = [
            item
            for position, item in enumerate(order)
            if sum(groups[order[:position]] == groups[item]) < (max_per_group or ITEM_COUNT)
        ][:k]
        assert items[items >= 0].tolist() == expected
        assert (np.diff(scores[items >= 0]) <= 0).all()
        if expected:
            best_score = case.scores[user, expected[0]] + adjustments[user, expected[0]]
            assert scores[0] == pytest.approx(best_score, abs=1e-4)


def test_evaluation_and_attribution_describe_the_served_lists(make_random_case):
    case = make_random_case(3, 200, ITEM_COUNT)
    pipeline, _ = add_random_reranker(case)
    constraints = CandidateConstraints.from_excluded_items(case.known)
    items, scores = pipeline.rank(case.queries, ITEM_COUNT, constraints)
    pairs = make_csr(~case.is_known)
    users, positions = np.nonzero(items >= 0)
    served = (users, items[users, positions])
    ranks = EvaluationSet.from_held_out(pairs, case.queries).compute_ranks(pipeline)
    np.testing.assert_array_equal(ranks[served], positions + 1)
    pairs.data = sum(pipeline.attribute_scores(case.queries, pairs, case.known).values())
    np.testing.assert_allclose(pairs[served], scores[users, positions], atol=1e-4)


def test_the_keras_and_numpy_networks_agree():
    rng, model = np.random.default_rng(0), build_network(3, seed=0)
    model.set_weights([rng.standard_normal(w.shape, np.float32) for w in model.get_weights()])
    reranker = set_network_weights(
        NeuralReranker({}, [], 0), {weight.path: weight.numpy() for weight in model.weights}
    )
    inputs = rng.standard_normal((24, 3), np.float32)
    np.testing.assert_allclose(
        reranker.apply_layers(inputs.reshape(4, 6, 3)).reshape(24, 1), model(inputs), atol=1e-4
    )


def test_training_learns_an_interaction_that_no_weighted_sum_can(make_random_case):
    case = make_random_case(0, 3000, ITEM_COUNT, weights=(0.1, 0.1, 0.1))
    logits = 2 * np.sign(case.signal_values[..., 0]) * np.sign(case.signal_values[..., 1])
    probabilities = special.softmax(np.where(case.is_known, -np.inf, logits), axis=1)
    held_out = make_csr(np.random.default_rng(0).multinomial(1, probabilities))
    retriever = case.pipeline.retriever
    examples = collect_examples(retriever, {}, case.queries, held_out, case.known)
    template = NeuralReranker({}, [*retriever.signals], 3)
    training, validation = examples[np.arange(2500)], examples[np.arange(2500, 3000)]
    reranker = train_reranker(
        template.fit_standardization(training), np.float32([0.1] * 3), training, 0, validation
    )
    constraints = CandidateConstraints.from_excluded_items(case.known)
    linear_share, neural_share = (
        (
            np.take_along_axis(logits, pipeline.rank(case.queries, 5, constraints).items, 1) > 0
        ).mean()
        for pipeline in (case.pipeline, replace(case.pipeline, reranker=reranker))
    )
    assert linear_share < 0.85 and neural_share > 0.95
