"""Recall, NDCG and hit ratio, from the ranks of held-out clicks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import get_row_indices, resize_matrix
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.weighted_sum import SignalWeights
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.queries import QueryBatch

type Metrics = dict[str, float]


def compute_user_metrics(
    ranks: sparse.csr_array, cutoffs: Sequence[int], click_counts: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Each user's metrics.

    Args:
        ranks: [users, items], the rank of each held-out click, from 1. No row is empty.
        cutoffs: Each K.
        click_counts: [users], the number of held-out clicks, if `ranks` lacks some of them.
    """
    users = get_row_indices(ranks)
    if click_counts is None:
        click_counts = np.diff(ranks.indptr)
    ideal_gains = np.cumsum(1 / np.log2(np.arange(click_counts.max(initial=1)) + 2))
    metrics = {}
    for k in cutoffs:
        is_hit = ranks.data <= k
        hits = np.bincount(users[is_hit], minlength=len(click_counts))
        gains = np.bincount(users[is_hit], 1 / np.log2(ranks.data[is_hit] + 1.0), len(click_counts))
        metrics[f"recall@{k}"] = hits / click_counts
        ideal_counts = np.minimum(click_counts, min(k, len(ideal_gains)))
        metrics[f"ndcg@{k}"] = gains / ideal_gains[ideal_counts - 1]
        metrics[f"hr@{k}"] = (hits > 0).astype(float)
    return metrics


def compute_mean_metrics(
    ranks: sparse.csr_array, cutoffs: Sequence[int], click_counts: np.ndarray | None = None
) -> Metrics:
    """The means of `compute_user_metrics`, which takes the same parameters."""
    metrics = compute_user_metrics(ranks, cutoffs, click_counts)
    return {name: float(values.mean()) for name, values in metrics.items()}


def compute_validation_score(metrics: Metrics, k: int) -> float:
    """What stopping and tuning maximise: Recall + NDCG at `k`, which is steadier than Recall."""
    return metrics[f"recall@{k}"] + metrics[f"ndcg@{k}"]


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """Users whose held-out clicks are ranked among all the items that are not excluded for them."""

    users: np.ndarray
    queries: QueryBatch  # this and the next two have a row for each of `users`
    held_out: sparse.csr_array  # may name items that the model lacks, which count as missed
    excluded_items: sparse.csr_array
    removed_item_mask: np.ndarray | None = None  # the items that are excluded for every user

    @classmethod
    def from_held_out(
        cls,
        held_out: sparse.csr_array,
        queries: QueryBatch,
        known: Interactions | None = None,
        max_users: int | None = None,
    ) -> EvaluationSet:
        """Takes every user with a held-out click, or a sample that is the same on every call.

        Args:
            held_out: [users, items], the clicks to find.
            queries: One for each user.
            known: Its clicks are left out of the ranking. By default, the queries' own are.
            max_users: The size of the sample.
        """
        users = np.flatnonzero(np.diff(held_out.indptr))
        if max_users is not None and len(users) > max_users:
            users = np.sort(np.random.default_rng(0).choice(users, max_users, replace=False))
        excluded_items = (known or queries.history).excluded_items[users]
        shape = (len(users), queries.history.n_items)
        return cls(users, queries[users], held_out[users], resize_matrix(excluded_items, shape))

    def sample_users(self, user_count: int) -> EvaluationSet:
        """The set for at most `user_count` evenly spaced users."""
        if user_count >= len(self.users):
            return self
        rows = np.arange(user_count) * len(self.users) // user_count
        names = ("users", "queries", "held_out", "excluded_items")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def compare_ranks(
        self,
        pipeline: RankingPipeline,
        baselines: Mapping[str, Scorer],
        alternative_weights: Sequence[SignalWeights] = (),
    ) -> list[sparse.csr_array]:
        """`compute_ranks` by `pipeline`, by each of `baselines` and of `alternative_weights`."""
        targets = self.held_out
        rankings = pipeline.compute_ranks(
            self.queries,
            targets,
            self.excluded_items,
            baselines,
            alternative_weights,
            self.removed_item_mask,
        )
        return [
            sparse.csr_array((r, targets.indices, targets.indptr), targets.shape) for r in rankings
        ]

    def compute_ranks(self, pipeline: RankingPipeline) -> sparse.csr_array:
        """Where `pipeline` puts each held-out click. It loses every tie."""
        return self.compare_ranks(pipeline, {})[0]

    def evaluate(self, pipeline: RankingPipeline, cutoffs: Sequence[int] = (20,)) -> Metrics:
        """The mean metrics of `pipeline` at each of `cutoffs`."""
        return compute_mean_metrics(self.compute_ranks(pipeline), cutoffs)
