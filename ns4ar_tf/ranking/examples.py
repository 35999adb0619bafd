"""Training examples for the weights and the reranker: candidates, with the held-out clicks."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from scipy import sparse

from ns4ar_tf.ranking.retrieval import CatalogueScores, map_catalogue_scores
from ns4ar_tf.ranking.scorer_batch import ScorerBatch
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.sparse_rows import contains_pairs

CANDIDATE_COUNT = 100


@dataclass(frozen=True, eq=False)
class RankingExamples:
    """A row for each user who has a held-out click among their candidates.

    Args:
        inputs: [B, n, inputs], each scorer's value at each candidate, in retrieval order.
        is_clicked: [B, n].
        items: [B, n], the candidates, padded with -1.
        click_counts: [B], the held-out clicks, whether or not they are candidates.
        query_indices: [B], each row's index among the queries that it was collected from.
    """

    inputs: np.ndarray
    is_clicked: np.ndarray
    items: np.ndarray
    click_counts: np.ndarray
    query_indices: np.ndarray

    @classmethod
    def concatenate(cls, examples: Sequence[RankingExamples]) -> RankingExamples:
        """The rows of all `examples`. They are truncated to the shortest candidate count."""
        width = min(each.inputs.shape[1] for each in examples)
        arrays = [[getattr(each, field.name) for each in examples] for field in fields(cls)]
        return cls(
            *(np.concatenate([a[:, :width] if a.ndim > 1 else a for a in x]) for x in arrays)
        )

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: np.ndarray) -> RankingExamples:
        return RankingExamples(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def is_candidate(self) -> np.ndarray:
        """[B, n], false for padding."""
        return self.items >= 0

    @property
    def targets(self) -> np.ndarray:
        """[B, n]: each user's clicks share a weight of 1, as in Recall."""
        return self.is_clicked / self.click_counts[:, None].astype(np.float32)


def collect_examples(
    retriever: WeightedSumScorer,
    features: dict[str, Scorer],
    queries: QueryBatch,
    held_out: sparse.csr_array,
    excluded_items: sparse.csr_array,
    candidate_count: int = CANDIDATE_COUNT,
) -> RankingExamples:
    """The examples among the candidates of `retriever`.

    Args:
        retriever: Its signals are the first inputs, whether or not they have a weight.
        features: The further inputs.
        queries: The users.
        held_out: [B, items], the clicks to predict.
        excluded_items: [B, items], what each user cannot be given.
        candidate_count: The candidates for each user.
    """
    bias, names = retriever.compute_bias(queries.history.n_items), [*retriever.signals, *features]
    click_counts = np.diff(held_out.indptr)

    def collect_batch(scores: CatalogueScores, rows: slice) -> RankingExamples:
        items = scores.apply_weights(retriever.weights, bias).retrieve_top_k(candidate_count).items
        query_indices = np.arange(rows.start, rows.stop)
        is_clicked = contains_pairs(held_out, query_indices, items) & (items >= 0)
        inputs = compute_inputs(scores.batch, features, names, items)
        examples = RankingExamples(inputs, is_clicked, items, click_counts[rows], query_indices)
        return examples[is_clicked.any(axis=1)]

    batches = map_catalogue_scores(collect_batch, retriever.signals, queries, excluded_items)
    return RankingExamples.concatenate(batches)


def compute_inputs(
    batch: ScorerBatch, features: dict[str, Scorer], names: list[str], candidates: np.ndarray
) -> np.ndarray:
    """[B, n, inputs]: the scorers `names`, of `batch` and then of `features`, at `candidates`."""
    signal_values = batch.score_candidates(names[: len(names) - len(features)], candidates)
    feature_values = ScorerBatch(features, batch.queries).score_candidates(features, candidates)
    return np.concatenate([signal_values, feature_values], axis=2)
