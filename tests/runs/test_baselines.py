"""A run never selects a pipeline that validates below one of its baselines."""

import numpy as np
import pytest
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.evaluation.metrics import EvaluationSet
from ns4ar_tf.ranking.constraints import CandidateConstraints
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.runs.baselines import blend_with_baseline, find_better_baseline
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch


def make_metrics(recall, ndcg):
    return {"recall@2": recall, "ndcg@2": ndcg}


@pytest.mark.parametrize(
    ("recall", "ndcg", "expected"), [(0.5, 0.25, None), (0.4, 0.5, "strong"), (0.6, 0.1, "strong")]
)
def test_a_baseline_is_better_by_recall_or_by_the_validation_score(recall, ndcg, expected):
    baselines = {"weak": make_metrics(0.1, 0.1), "strong": make_metrics(0.5, 0.25)}
    assert find_better_baseline(make_metrics(recall, ndcg), baselines, 2) == expected


@pytest.mark.parametrize(
    ("model_scores", "expected_items"),
    [
        ([0, 1e9, 2e9, 3e9, 4e9], [0, 2]),  # every mixture is worse than the baseline alone
        ([0, 1, 0, 0, 2], [0, 1]),  # the model knows of item 1, and the baseline of item 0
    ],
)
def test_the_mixture_is_at_least_as_good_as_the_baseline(model_scores, expected_items):
    queries = QueryBatch.from_interactions(
        Interactions.from_matrices(sparse.csr_array((3, 5), dtype=np.float32))
    )
    clicks = sparse.csr_array(np.eye(5, dtype=np.float32)[[0, 0, 1]])
    retriever = WeightedSumScorer({"model": PerItem(np.float32(model_scores))}, {"model": 1.0})
    pipeline = blend_with_baseline(
        RankingPipeline(retriever),
        "baseline",
        {"baseline": PerItem(np.float32([9, 4, 4.2, 1, 0]))},
        EvaluationSet.from_held_out(clicks, queries),
        k=2,
    )
    constraints = CandidateConstraints.from_excluded_items(sparse.csr_array((3, 5)))
    assert pipeline.rank(queries, 2, constraints).items.tolist() == [expected_items] * 3
