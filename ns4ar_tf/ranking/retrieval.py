"""Finds each query's best eligible items by a weighted sum, among all items or candidates."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ns4ar_tf.ranking import kernels
from ns4ar_tf.ranking.constraints import Cap
from ns4ar_tf.ranking.scorer_batch import (
    DEFAULT_BATCH_SIZE,
    ScorerBatch,
    get_int32_structure,
    map_batches,
)
from ns4ar_tf.ranking.weighted_sum import SignalWeights
from ns4ar_tf.scorers.base import DenseScorer, Scorer
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.utils.sparse_products import CsrArrays

UNRANKED = np.iinfo(np.int32).max  # the rank of an item that cannot be recommended
# A larger batch multiplies faster, if its scores stay in the cache and every core still has work.
_LARGE_BATCH_SIZE, _MAX_CACHED_SCORES, _MIN_QUERIES_FOR_LARGE_BATCHES = 256, 1 << 24, 4096
_MIN_BATCH_SIZE, _MAX_BUFFERED_SCORES = 16, 1 << 25  # 134 MB for each thread


class RankedLists(NamedTuple):
    """Items [B, k], best first and padded with -1, and their scores. The lower index wins a tie."""

    items: np.ndarray
    scores: np.ndarray

    @classmethod
    def allocate(cls, query_count: int, k: int) -> RankedLists:
        """Uninitialised lists of `k` items for `query_count` queries."""
        return cls(np.empty((query_count, k), np.int32), np.empty((query_count, k), np.float32))

    @classmethod
    def concatenate(cls, batches: Iterable[RankedLists]) -> RankedLists:
        """The lists of all `batches`."""
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def sort(self, k: int | None = None) -> RankedLists:
        """The best `k` of each list, in order."""
        # One integer key sorts several times faster than `np.lexsort` does. Adding 0 removes -0.
        bits = (self.scores + 0).astype(np.float32, copy=False).view(np.int32)
        score_keys = bits ^ (bits >> 31 & np.int32(0x7FFFFFFF))  # ordered as the scores are
        order = np.argsort(self.items - (score_keys.astype(np.int64) << 32))[:, :k]
        return RankedLists(*(np.take_along_axis(array, order, 1) for array in self))


class CatalogueScores:
    """A batch's scores for every item.

    Args:
        batch: The scorers and the queries.
        terms: Their values, with the weights and the excluded items.
        fill_products: Writes the products of the dense scorer at an index to `terms`, once.
    """

    def __init__(
        self, batch: ScorerBatch, terms: kernels.ScoreTerms, fill_products: Callable[[int], None]
    ) -> None:
        self.batch, self._terms, self._fill_products = batch, terms, fill_products

    def apply_weights(self, weights: SignalWeights, bias: np.ndarray) -> CatalogueScores:
        """The scores under `weights`, with `bias` [items] for the per-item scorers."""
        terms = self._terms._replace(
            dense_weights=_get_weights(weights, self.batch.query_vectors),
            sparse_weights=_get_weights(weights, self.batch.sparse_scores),
            bias=bias,
        )
        for index in np.flatnonzero(terms.dense_weights).tolist():
            self._fill_products(index)
        return CatalogueScores(self.batch, terms, self._fill_products)

    def add_adjustments(self, items: np.ndarray, adjustments: np.ndarray) -> CatalogueScores:
        """The scores with `adjustments` [B, n] added at `items` [B, n], which -1 pads."""
        terms = self._terms._replace(adjusted_items=items, adjustments=adjustments)
        return CatalogueScores(self.batch, terms, self._fill_products)

    def add_bias(self, bias: np.ndarray) -> CatalogueScores:
        """The scores with `bias` [items] added for every query."""
        terms = self._terms._replace(bias=self._terms.bias + bias)
        return CatalogueScores(self.batch, terms, self._fill_products)

    def to_dense(self) -> np.ndarray:
        """[B, items], with -inf for an excluded item."""
        scores = np.empty((len(self.batch.queries), len(self._terms.bias)), np.float32)
        kernels.fill_scores(self._terms, scores)
        return scores

    def retrieve_top_k(self, k: int, caps: kernels.Caps | None = None) -> RankedLists:
        """The best `k` items that `caps` allow."""
        lists = RankedLists.allocate(len(self.batch.queries), min(k, len(self._terms.bias)))
        if caps is not None:
            kernels.select_capped_top_k(self._terms, caps, *lists)
        else:
            kernels.select_top_k(self._terms, *lists)
        return lists.sort()

    def compute_ranks(self, targets: sparse.csr_array) -> np.ndarray:
        """The rank, from 1, of each entry of `targets` [B, items]. It loses every tie."""
        return kernels.count_ranks(self._terms, get_int32_structure(targets), UNRANKED)


class SingleQueryScores:
    """`CatalogueScores` for a `batch` of one query, whose `scores` [items] fit in one array."""

    def __init__(self, batch: ScorerBatch, scores: np.ndarray) -> None:
        self.batch, self._scores = batch, scores

    @classmethod
    def compute(
        cls, batch: ScorerBatch, weights: SignalWeights, bias: np.ndarray, excluded: np.ndarray
    ) -> SingleQueryScores:
        """The scores of `batch` under `weights` and `bias`, with -inf at the items `excluded`."""
        scores = bias.copy()
        for name, scorer in batch.scorers.items():
            if weights.get(name) and not isinstance(scorer, PerItem):
                scores += np.float32(weights[name]) * batch.score_single_query(name)
        scores[excluded] = -np.inf
        return cls(batch, scores)

    def add_adjustments(self, items: np.ndarray, adjustments: np.ndarray) -> SingleQueryScores:
        """The scores with `adjustments` [1, n] added at `items` [1, n], which -1 pads."""
        scores = self._scores.copy()
        scores[items[items >= 0]] += adjustments[items >= 0]
        return SingleQueryScores(self.batch, scores)

    def add_bias(self, bias: np.ndarray) -> SingleQueryScores:
        """The scores with `bias` [items] added."""
        return SingleQueryScores(self.batch, self._scores + bias)

    def retrieve_top_k(self, k: int, caps: kernels.Caps | None = None) -> RankedLists:
        """The best `k` items that `caps` allow."""
        scores, k = self._scores, min(k, len(self._scores))
        if caps is not None:
            lists = RankedLists.allocate(1, k)
            pairs = np.array([0, len(scores)], np.int32), np.arange(len(scores), dtype=np.int32)
            kernels.select_top_candidates(pairs, scores.copy(), caps, *lists)
            return lists
        items = (scores >= np.partition(scores, -k)[-k]).nonzero()[0].astype(np.int32)
        items = items[np.argsort(-scores[items], kind="stable")[None, :k]]
        return RankedLists(np.where(scores[items] > -np.inf, items, -1), scores[items])


class CandidateScores:
    """A batch's scores for some candidates of each query. Its cost ignores the catalogue's size.

    Args:
        batch: The scorers and the queries.
        candidates: [B, items], with sorted rows.
        scores: One for each entry of `candidates`.
    """

    def __init__(
        self, batch: ScorerBatch, candidates: sparse.csr_array, scores: np.ndarray
    ) -> None:
        self.batch, self._candidates, self._scores = batch, candidates, scores

    @classmethod
    def compute(
        cls,
        batch: ScorerBatch,
        candidates: sparse.csr_array,
        weights: SignalWeights,
        bias: np.ndarray,
    ) -> CandidateScores:
        """Scores `candidates` for `batch` under `weights`, with `bias` for the per-item scorers."""
        names = [name for name, scorer in batch.scorers.items() if not isinstance(scorer, PerItem)]
        values = batch.score_pairs(names, get_int32_structure(candidates))
        return cls(
            batch, candidates, bias[candidates.indices] + _get_weights(weights, names) @ values
        )

    def add_adjustments(self, items: np.ndarray, adjustments: np.ndarray) -> CandidateScores:
        """The scores with `adjustments` [B, n] added at `items` [B, n], which -1 pads."""
        candidates, (rows, columns) = self._candidates, np.nonzero(items >= 0)
        entry_rows = np.arange(len(items)).repeat(np.diff(candidates.indptr))
        entries = np.searchsorted(
            entry_rows << 32 | candidates.indices, rows << 32 | items[rows, columns]
        )
        scores = self._scores.copy()
        scores[entries] += adjustments[rows, columns]
        return CandidateScores(self.batch, candidates, scores)

    def add_bias(self, bias: np.ndarray) -> CandidateScores:
        """The scores with `bias` [items] added for every query."""
        scores = self._scores + bias[self._candidates.indices]
        return CandidateScores(self.batch, self._candidates, scores)

    def retrieve_top_k(self, k: int, caps: kernels.Caps | None = None) -> RankedLists:
        """The best `k` candidates that `caps` allow."""
        query_count, item_count = self._candidates.shape
        lists = RankedLists.allocate(query_count, min(k, item_count))
        if caps is None:
            empty = np.zeros(0, np.int32)
            caps = (np.zeros(item_count + 1, np.int32), empty), empty
        structure = get_int32_structure(self._candidates)
        kernels.select_top_candidates(structure, self._scores.copy(), caps, *lists)
        return lists


type BatchScores = CatalogueScores | SingleQueryScores | CandidateScores


def map_catalogue_scores[Result](
    function: Callable[[CatalogueScores, slice], Result],
    scorers: Mapping[str, Scorer],
    queries: QueryBatch,
    excluded_items: sparse.csr_array,
) -> list[Result]:
    """`function` of each batch's scores, which still need `apply_weights`, and of its positions.

    Args:
        function: Must not keep the scores, whose buffer is reused.
        scorers: The scorers to evaluate.
        queries: Whom to score for.
        excluded_items: [queries, items], the pairs that score -inf.
    """
    dense_scorers = [scorer for scorer in scorers.values() if isinstance(scorer, DenseScorer)]
    scores_per_query, thread_state = len(dense_scorers) * queries.history.n_items, threading.local()
    max_batch_size = max(_MAX_BUFFERED_SCORES // max(scores_per_query, 1), _MIN_BATCH_SIZE)
    batch_size = min(DEFAULT_BATCH_SIZE, max_batch_size)
    fits_cache = _LARGE_BATCH_SIZE * scores_per_query <= _MAX_CACHED_SCORES
    if fits_cache and len(queries) > _MIN_QUERIES_FOR_LARGE_BATCHES:
        batch_size = _LARGE_BATCH_SIZE

    def apply(batch: ScorerBatch, rows: slice) -> Result:
        if not hasattr(thread_state, "buffer"):  # new pages would cost more than the product
            size = min(batch_size, len(queries)) * scores_per_query
            thread_state.buffer = np.empty(size, np.float32)
        query_count = len(batch.queries)
        products = thread_state.buffer[: query_count * scores_per_query].reshape(
            len(dense_scorers), query_count, queries.history.n_items
        )
        query_vectors = list(batch.query_vectors.values())

        @cache
        def fill_products(index: int) -> None:  # `np.dot` would first zero the output
            np.matmul(query_vectors[index], dense_scorers[index].items.T, out=products[index])

        empty = np.zeros((query_count, 0), np.float32)
        terms = kernels.ScoreTerms(
            products=products,
            dense_weights=empty.ravel(),
            bias=empty.ravel(),
            sparse_scores=_stack_sparse_scores(batch),
            sparse_weights=empty.ravel(),
            excluded_items=get_int32_structure(excluded_items[rows]),
            adjusted_items=empty.astype(np.int32),
            adjustments=empty,
        )
        return function(CatalogueScores(batch, terms, fill_products), rows)

    return map_batches(apply, scorers, queries, batch_size)


def retrieve_by_sparse_scores(
    batch: ScorerBatch,
    weights: SignalWeights,
    bias: np.ndarray,
    excluded_items: sparse.csr_array,
    k: int,
) -> np.ndarray:
    """[B, k] in no order: the best items that an item-to-item scorer reaches, padded with -1.

    Args:
        batch: The scorers and the queries. Dense scorers do not count.
        weights: The scorers' weights.
        bias: [items], added to every query's scores.
        excluded_items: [B, items], what each query may not get.
        k: The most items for each query.
    """
    return kernels.select_top_reached(
        _stack_sparse_scores(batch),
        _get_weights(weights, batch.sparse_scores),
        bias,
        get_int32_structure(excluded_items),
        k,
    )


def join_caps(caps: Sequence[Cap]) -> kernels.Caps | None:
    """All `caps` as the kernels take them, or None if there is none."""
    if not caps:
        return None
    groups = caps[0].groups if len(caps) == 1 else sparse.hstack([c.groups for c in caps], "csr")
    capacities = np.repeat([cap.max_count for cap in caps], [cap.groups.shape[1] for cap in caps])
    return get_int32_structure(groups), capacities.astype(np.int32)


def _stack_sparse_scores(batch: ScorerBatch) -> CsrArrays:
    matrices = list(batch.sparse_scores.values()) or [sparse.csr_array((0, 1), dtype=np.float32)]
    stacked = matrices[0] if len(matrices) == 1 else sparse.vstack(matrices, format="csr")
    return *get_int32_structure(stacked), stacked.data.astype(np.float32, copy=False)


def _get_weights(weights: SignalWeights, names: Iterable[str]) -> np.ndarray:
    return np.array([weights.get(name, 0) for name in names], np.float32)
