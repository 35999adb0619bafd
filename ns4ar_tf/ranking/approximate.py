"""Retrieves for many users without scoring every item.

An index of the item vectors proposes candidates, the item-to-item signals add their own, and all
are then scored exactly. The search width is the least at which a sample keeps its exact lists.
"""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ns4ar_tf.data.matrices import make_binary_matrix
from ns4ar_tf.ranking.constraints import CandidateConstraints
from ns4ar_tf.ranking.flattening import flatten_items, flatten_queries
from ns4ar_tf.ranking.item_index import ItemIndex, import_faiss
from ns4ar_tf.ranking.pipeline import RankFunction, RankingPipeline, rank_by_mask
from ns4ar_tf.ranking.retrieval import RankedLists, retrieve_by_sparse_scores
from ns4ar_tf.ranking.scorer_batch import ScorerBatch
from ns4ar_tf.scorers.base import DenseScorer
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.utils.progress import logger

MIN_USERS, MIN_ITEMS = 10_000, 60_000  # below either, exact ranking is about as fast
_MIN_OVERLAP = 0.995  # with the sample's exact lists, which leaves a margin over 99% for all users
_MIN_ELIGIBLE_SHARE = 0.5  # of the items; below it, the stored index mostly finds excluded ones
_BUILD_SECONDS_PER_ITEM = 2e-5
_SAMPLE_SIZE, _TRAINING_K = 1024, 10
_BATCH_SIZE = 512  # candidates are few, so Python's cost for each batch would dominate a small one


class _SearchWidth(NamedTuple):
    cluster_share: float
    extra_candidates: int  # from the index, and as many from the item-to-item signals


_SEARCH_WIDTHS = [
    _SearchWidth(2 ** (step / 2) / 64, round(50 * 2 ** (step / 4))) for step in (-4, -2, *range(11))
]


@dataclass(frozen=True, eq=False)
class _ApproximateRanker:
    """A `RankFunction` for the best `k` of `pipeline` among what `index` finds at `width`."""

    pipeline: RankingPipeline
    k: int
    index: ItemIndex
    width: _SearchWidth = _SEARCH_WIDTHS[0]

    def __call__(self, queries: QueryBatch, constraints: CandidateConstraints) -> RankedLists:
        return rank_by_mask(
            queries,
            constraints,
            constraints.is_restricted,
            self._rank_exactly,
            self._rank_index_candidates,
        )

    def calibrate(
        self, queries: QueryBatch, constraints: CandidateConstraints
    ) -> _ApproximateRanker | None:
        """At the least width that keeps the exact lists of `queries`. None if no width does."""
        expected = self._rank_exactly(queries, constraints).items
        for width in _SEARCH_WIDTHS:
            ranker = replace(self, width=width)
            overlap = _compute_overlap(ranker(queries, constraints).items, expected)
            if overlap >= _MIN_OVERLAP:
                logger.info("The index keeps %.1f%% of a sample's exact lists.", 100 * overlap)
                return ranker
        logger.info("Ranking exactly: an index keeps only %.1f%% of the lists.", 100 * overlap)
        return None

    def _rank_exactly(self, queries: QueryBatch, constraints: CandidateConstraints) -> RankedLists:
        return self.pipeline.rank(queries, self.k, constraints)

    def _rank_index_candidates(
        self, queries: QueryBatch, constraints: CandidateConstraints
    ) -> RankedLists:
        """A list that the candidates cannot fill is ranked exactly."""
        retriever, reranker = self.pipeline.retriever, self.pipeline.reranker
        count = max(self.k, reranker.candidate_count if reranker else 0)
        count += self.width.extra_candidates
        bias = self.pipeline.compute_bias(constraints)
        vectors = flatten_queries(retriever, queries)
        found = self.index.search(vectors, count, self.width.cluster_share)

        def propose(batch: ScorerBatch, rows: slice) -> sparse.csr_array:
            items, excluded_items = found[rows], constraints.excluded_items[rows]
            if batch.sparse_scores:
                reached_items = retrieve_by_sparse_scores(
                    batch, retriever.weights, bias, excluded_items, count
                )
                items = np.hstack([items, reached_items])
            items = np.sort(items)  # many times faster than SciPy's sort of the matrix
            return make_binary_matrix(
                np.nonzero(items >= 0)[0], items[items >= 0], excluded_items.shape
            )

        lists = self.pipeline.rank_candidates(queries, self.k, constraints, propose, _BATCH_SIZE)
        if len(short := np.flatnonzero(lists.items[:, -1] < 0)):
            exact_lists = self._rank_exactly(queries[short], constraints[short])
            lists.items[short], lists.scores[short] = exact_lists
        return lists


def estimate_index_seconds(item_count: int) -> float:
    """About how long `build_item_index` takes for `item_count` items."""
    return _BUILD_SECONDS_PER_ITEM * item_count if item_count >= MIN_ITEMS else 0


def build_item_index(pipeline: RankingPipeline, queries: QueryBatch) -> ItemIndex | None:
    """The index to store with `pipeline`, if it is faster for `queries` and keeps their lists."""
    history = queries.history
    if history.n_items < MIN_ITEMS:  # before `excluded_items` is computed
        return None
    constraints = CandidateConstraints.from_excluded_items(history.excluded_items)
    has_history = history.activity > 0
    if _find_exact_ranking_reason(pipeline, constraints, has_history) or not _has_faiss():
        return None
    sample = _draw_sample(queries, constraints, has_history)
    index = _build_index(pipeline, *sample)
    return index if _ApproximateRanker(pipeline, _TRAINING_K, index).calibrate(*sample) else None


def make_approximate_ranker(
    pipeline: RankingPipeline,
    index: ItemIndex | None,
    queries: QueryBatch,
    constraints: CandidateConstraints,
    query_mask: np.ndarray,
    k: int,
    *,
    is_requested: bool,
) -> RankFunction | None:
    """A function for the best `k` of `pipeline`. None if ranking should be exact.

    Args:
        pipeline: What to approximate.
        index: The one stored with `pipeline`. Without one, an index is built.
        queries: Those of the whole request.
        constraints: Those of `queries`.
        query_mask: Which of `queries` the function will rank for.
        k: The length of a list.
        is_requested: Whether to require faiss, and to log why ranking is exact.
    """
    if is_requested:
        import_faiss()
    query_mask = query_mask & ~constraints.is_restricted
    if reason := _find_exact_ranking_reason(pipeline, constraints, query_mask):
        if is_requested:
            logger.info("Ranking exactly, since %s.", reason)
        return None
    if not _has_faiss():
        return None
    sample = _draw_sample(queries, constraints, query_mask)
    is_mostly_eligible = 1 - constraints.excluded_item_mask.mean() >= _MIN_ELIGIBLE_SHARE
    if not (index and index.is_readable() and is_mostly_eligible):
        index = _build_index(pipeline, *sample)
    return _ApproximateRanker(pipeline, k, index).calibrate(*sample)


def _find_exact_ranking_reason(
    pipeline: RankingPipeline, constraints: CandidateConstraints, query_mask: np.ndarray
) -> str | None:
    """Why an index would not help the queries in `query_mask`, if it would not."""
    if constraints.boosts is not None:  # the index would not propose a boosted item
        return "the request has a boost"
    if not pipeline.retriever.get_weighted(DenseScorer):
        return "the run has no item vectors to index"
    eligible_count = np.count_nonzero(~constraints.excluded_item_mask)
    if np.count_nonzero(query_mask) < MIN_USERS or eligible_count < MIN_ITEMS:
        return "an index is no faster for so few users or items"
    return None


def _has_faiss() -> bool:
    if not (is_installed := find_spec("faiss") is not None):
        logger.info("With the extra [approximate], an index would rank for all users faster.")
    return is_installed


def _draw_sample(
    queries: QueryBatch, constraints: CandidateConstraints, query_mask: np.ndarray
) -> tuple[QueryBatch, CandidateConstraints]:
    positions = np.random.default_rng(0).permutation(np.flatnonzero(query_mask))
    positions = np.sort(positions[:_SAMPLE_SIZE])
    return queries[positions], constraints[positions]


def _build_index(
    pipeline: RankingPipeline, queries: QueryBatch, constraints: CandidateConstraints
) -> ItemIndex:
    retriever, mask = pipeline.retriever, constraints.excluded_item_mask
    vectors = flatten_items(retriever, len(mask))
    return ItemIndex.build(vectors, np.flatnonzero(~mask), flatten_queries(retriever, queries))


def _compute_overlap(actual: np.ndarray, expected: np.ndarray) -> float:
    matches = [np.isin(row[row >= 0], other) for row, other in zip(expected, actual, strict=True)]
    return float(np.concatenate([[True], *matches]).mean())
