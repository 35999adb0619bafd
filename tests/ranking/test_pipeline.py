"""Retrieval and metrics against dense NumPy and scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from sklearn.metrics import ndcg_score, recall_score, roc_auc_score

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.evaluation.diagnostics import compute_breakdown, compute_shown_auc
from ns4ar_tf.evaluation.metrics import EvaluationSet
from ns4ar_tf.ranking.constraints import CandidateConstraints
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.retrieval import UNRANKED, retrieve_by_sparse_scores
from ns4ar_tf.ranking.scorer_batch import ScorerBatch
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch


def make_csr(dense):
    return sparse.csr_array(np.asarray(dense, np.float32))


def make_queries(clicks):
    return QueryBatch.from_interactions(Interactions.from_matrices(make_csr(clicks)))


def rank_unclicked(pipeline, queries, k):
    return pipeline.rank(
        queries, k, CandidateConstraints.from_excluded_items(queries.history.clicks)
    )


@pytest.mark.parametrize("k", [1, 5, 20, 1000])
def test_metrics_agree_with_scikit_learn(make_random_case, k):
    case = make_random_case(0)
    held_out = case.is_held_out
    held_out[0], held_out[1] = False, ~case.is_known[1] & (np.arange(300) % 2 == 0)  # none; many
    actual = EvaluationSet.from_held_out(make_csr(held_out), case.queries).evaluate(
        case.pipeline, [k]
    )
    is_tested = held_out.any(axis=1)
    scores, labels = np.where(case.is_known, -1e9, case.scores)[is_tested], held_out[is_tested]
    is_listed = stats.rankdata(-scores, axis=1, method="ordinal") <= k
    assert actual == pytest.approx(
        {
            f"recall@{k}": recall_score(labels, is_listed, average="samples"),
            f"ndcg@{k}": ndcg_score(labels, scores, k=k),
            f"hr@{k}": (labels & is_listed).any(axis=1).mean(),
        }
    )


def test_sparse_retrieval_gives_distinct_items_that_are_reached_and_not_excluded():
    rng = np.random.default_rng(0)
    is_known, bias = rng.random((9, 60)) < 0.05, rng.standard_normal(60, np.float32)
    first, second = rng.random((2, 60, 60)) * (rng.random((2, 60, 60)) < 0.1)
    scorers = {"first": ItemToItem(make_csr(first)), "second": ItemToItem(make_csr(second))}
    batch, weights = ScorerBatch(scorers, make_queries(is_known)), {"first": 2, "second": -1}
    actual = retrieve_by_sparse_scores(batch, weights, bias, make_csr(is_known), 12)
    scores = is_known @ (2 * first - second) + bias
    is_eligible = (is_known @ (first + second) > 0) & ~is_known
    for items, row_scores, row_mask in zip(actual, scores, is_eligible, strict=True):
        expected = [item for item in np.argsort(-row_scores) if row_mask[item]][:12]
        assert sorted(items) == sorted(expected + [-1] * (12 - len(expected)))


def test_large_batches_give_the_same_lists(make_random_case):
    case = make_random_case(0, user_count=5000, item_count=40)
    expected = np.where(case.is_known, -np.inf, case.scores).argmax(axis=1)
    np.testing.assert_array_equal(
        rank_unclicked(case.pipeline, case.queries, 1).items[:, 0], expected
    )


@given(
    seed=st.integers(0, 99),
    user_count=st.sampled_from([1, 30, 300]),
    item_count=st.integers(3, 400),
    k=st.integers(1, 30),
)
def test_top_k_equals_a_full_sort(make_random_case, seed, user_count, item_count, k):
    case = make_random_case(seed, user_count, item_count)
    order, is_blocked = (
        np.random.default_rng(seed).permutation(user_count),
        np.arange(item_count) == 1,
    )
    constraints = CandidateConstraints.from_excluded_items(case.known[order])
    constraints = replace(constraints, excluded_item_mask=is_blocked)
    items, scores = case.pipeline.rank(case.queries[order], k, constraints)
    masked_scores = np.where(case.is_known | is_blocked, -np.inf, case.scores)[order]
    expected = -np.sort(-masked_scores, axis=1)[:, :k]
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-4)
    item_scores = np.where(items < 0, -np.inf, np.take_along_axis(masked_scores, items, axis=1))
    np.testing.assert_allclose(item_scores, expected, rtol=1e-4, atol=1e-4)


def test_attributed_terms_add_up_to_the_scores(make_random_case):
    case = make_random_case(2, user_count=200)
    terms = case.pipeline.attribute_scores(case.queries, make_csr(case.is_held_out), case.known)
    np.testing.assert_allclose(sum(terms.values()), case.scores[case.is_held_out], atol=1e-4)


@given(scores=st.lists(st.integers(0, 3), min_size=1, max_size=40), k=st.integers(1, 40))
def test_the_lower_index_wins_a_tie(scores, k):
    pipeline = RankingPipeline.from_scorers(bias=PerItem(np.float32(scores)))
    expected = sorted(range(len(scores)), key=lambda item: -scores[item])[:k]
    assert rank_unclicked(pipeline, make_queries([[0] * len(scores)]), k).items.tolist() == [
        expected
    ]


@pytest.mark.parametrize("score", [0, 1, -1])
def test_ties_are_not_hits(score):
    pipeline = RankingPipeline.from_scorers(bias=PerItem(np.full(6, score, np.float32)))
    users = EvaluationSet.from_held_out(make_csr([[1, 1, 0, 0, 0, 0]]), make_queries([[0] * 6]))
    metrics = users.evaluate(pipeline, [4, 5])
    assert (metrics["recall@4"], metrics["recall@5"]) == (0, 0.5)


def test_an_item_that_the_model_lacks_counts_as_missed():
    pipeline = RankingPipeline.from_scorers(bias=PerItem(np.float32([1, 2])))
    users = EvaluationSet.from_held_out(make_csr([[0, 1, 1]]), make_queries([[0, 0]]))
    assert users.compute_ranks(pipeline).data.tolist() == [1, UNRANKED]
    assert users.evaluate(pipeline)["recall@20"] == 0.5


def test_auc_against_impressions_agrees_with_scikit_learn(make_random_case):
    case = make_random_case(1)
    expected = [
        roc_auc_score(is_click[is_click | is_shown], scores[is_click | is_shown])
        for scores, is_click, is_shown in zip(
            case.scores, case.is_held_out, case.is_known, strict=True
        )
    ]
    arguments = case.pipeline, case.queries, make_csr(case.is_held_out)
    assert compute_shown_auc(*arguments, case.known) == pytest.approx(np.mean(expected))
    assert compute_shown_auc(*arguments, make_csr(case.is_known * 0)) is None


def test_breakdown_by_hand():
    queries = make_queries([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 1, 1, 0, 0]])
    held_out = make_csr([[0, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0, 1, 0]])
    users = EvaluationSet.from_held_out(held_out, queries)
    assert compute_breakdown(users, np.array([[1], [4], [4]]), queries.history) == {
        "coverage": 0.4,
        **{"quiet users": 1, "middle users": 0, "active users": 0},
        **{"rare items": 0, "middle items": 0, "popular items": 1},
    }


@pytest.mark.parametrize("k", [1, 100, 1500])
@pytest.mark.parametrize("level_count", [1, 3, 10**6])
def test_a_large_catalogue_is_ranked_as_by_a_stable_sort(k, level_count):
    rng = np.random.default_rng(0)
    scores = (rng.integers(level_count, size=9001) - level_count // 2).astype(np.float32)
    is_known = rng.random((4, len(scores))) < np.array([[0], [0.5], [0.995], [1]])
    pipeline = RankingPipeline.from_scorers(bias=PerItem(scores))
    actual = rank_unclicked(pipeline, make_queries(is_known), k).items
    order = np.argsort(-scores, kind="stable")
    for items, row_mask in zip(actual, is_known, strict=True):
        assert items.tolist() == [*order[~row_mask[order]], *[-1] * k][:k]
