"""Evaluates scorers for a small batch of queries, and spreads such batches over the cores."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

from ns4ar_tf.ranking import kernels
from ns4ar_tf.ranking.single_query import SingleHistory
from ns4ar_tf.scorers.base import DenseScorer, Scorer
from ns4ar_tf.scorers.item_to_item import ItemToGroup, ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.sparse_rows import CsrStructure
from ns4ar_tf.utils.parallel import map_slices, split_into_slices

DEFAULT_BATCH_SIZE = 128


@dataclass(frozen=True, eq=False)
class ScorerBatch:
    """The `scorers` applied to `queries`. Each is computed once, whatever reads it."""

    scorers: Mapping[str, Scorer]
    queries: QueryBatch

    @cached_property
    def query_vectors(self) -> dict[str, np.ndarray]:
        """[B, d] for each dense scorer."""
        return {
            name: scorer.encode_queries(self.queries)
            for name, scorer in self.scorers.items()
            if isinstance(scorer, DenseScorer)
        }

    @cached_property
    def sparse_scores(self) -> dict[str, sparse.csr_array]:
        """[B, items] for each item-to-item scorer."""
        matrices = {}
        for name, scorer in self.scorers.items():
            if isinstance(scorer, ItemToItem):
                matrices[name] = scores = scorer.score_histories(self.queries.history)
                if (spreads := self._compute_spreads(scorer)) is not None:
                    scores.data *= np.repeat(spreads, np.diff(scores.indptr))
        return matrices

    def score_single_query(self, name: str, items: np.ndarray | None = None) -> np.ndarray:
        """The scorer `name` for a batch of one query: at `items`, or else over the catalogue."""
        scorer, selection = self.scorers[name], slice(None) if items is None else items
        if isinstance(scorer, PerItem):
            return scorer.scores[selection]
        if isinstance(scorer, DenseScorer):
            return scorer.items[selection] @ self.query_vectors[name][0]
        assert isinstance(scorer, ItemToItem)
        history, spreads = self._single_history, self._compute_spreads(scorer)
        row = (
            history.score_catalogue(scorer) if items is None else history.score_items(scorer, items)
        )
        return row if spreads is None else row * spreads

    def score_pairs(self, names: Iterable[str], pairs: CsrStructure) -> np.ndarray:
        """[scorers, pairs]: the scorers `names` at each query's items in `pairs`."""
        rows = [self._score_pairs(name, pairs) for name in names]
        return np.array(rows, np.float32).reshape(len(rows), len(pairs[1]))

    def score_candidates(self, names: Iterable[str], candidates: np.ndarray) -> np.ndarray:
        """[B, n, scorers] at `candidates` [B, n]. The values at its padding, -1, are arbitrary."""
        row_starts = np.arange(len(candidates) + 1, dtype=np.int32) * candidates.shape[1]
        values = self.score_pairs(names, (row_starts, candidates.clip(0).ravel()))
        return values.T.reshape(*candidates.shape, len(values))

    @cached_property
    def _single_history(self) -> SingleHistory:
        return SingleHistory(self.queries.history)

    def _compute_spreads(self, scorer: ItemToItem) -> np.ndarray | None:
        """[B]: the deviations of the scorer that is `scorer.spread_of`, if there is one."""
        if not isinstance(other := self.scorers.get(scorer.spread_of or ""), Vectors):
            return None
        return other.compute_score_deviations(self.query_vectors[str(scorer.spread_of)])

    def _score_pairs(self, name: str, pairs: CsrStructure) -> np.ndarray:
        scorer, (row_starts, items) = self.scorers[name], pairs
        if len(self.queries) == 1:
            return self.score_single_query(name, items)
        if isinstance(scorer, PerItem):
            return scorer.scores[items]
        if isinstance(scorer, DenseScorer):
            return kernels.gather_products(self.query_vectors[name], scorer.items, pairs)
        matrix = self.sparse_scores[name]
        columns = scorer.groups[items] if isinstance(scorer, ItemToGroup) else items
        structure = get_int32_structure(matrix)
        return kernels.gather_entries(
            structure, matrix.data, matrix.shape[1], (row_starts, columns)
        )


def get_int32_structure(matrix: sparse.csr_array) -> CsrStructure:
    """The structure of `matrix` with one index type, so that each kernel is compiled once."""
    return matrix.indptr.astype(np.int32, copy=False), matrix.indices.astype(np.int32, copy=False)


def map_batches[Result](
    function: Callable[[ScorerBatch, slice], Result],
    scorers: Mapping[str, Scorer],
    queries: QueryBatch,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> list[Result]:
    """`function` of each `batch_size` of `queries` under `scorers`, and of their positions."""
    if len(queries) <= batch_size:  # a service's request: threads would cost more than they save
        return [function(ScorerBatch(scorers, queries), slice(0, len(queries)))]

    def apply(rows: slice) -> Result:
        return function(ScorerBatch(scorers, queries[np.arange(rows.start, rows.stop)]), rows)

    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        return list(map_slices(apply, split_into_slices(len(queries), batch_size), "Ranking"))


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()
