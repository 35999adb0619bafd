"""The ranking pipeline: retrieval, features, reranker, caps and top k.

Evaluation, `recommend`, `explain` and the service all run it, and the export mirrors it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ns4ar_tf.data.matrices import subtract_pairs
from ns4ar_tf.ranking import kernels
from ns4ar_tf.ranking.constraints import CandidateConstraints
from ns4ar_tf.ranking.reranker import NeuralReranker
from ns4ar_tf.ranking.retrieval import (
    BatchScores,
    CandidateScores,
    CatalogueScores,
    RankedLists,
    SingleQueryScores,
    join_caps,
    map_catalogue_scores,
)
from ns4ar_tf.ranking.scorer_batch import (
    DEFAULT_BATCH_SIZE,
    ScorerBatch,
    get_int32_structure,
    map_batches,
)
from ns4ar_tf.ranking.weighted_sum import SignalWeights, WeightedSumScorer
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.queries import QueryBatch

RERANKER = "reranker"  # its name among the terms of a score
type RankFunction = Callable[[QueryBatch, CandidateConstraints], RankedLists]


@dataclass(frozen=True, eq=False)
class RankingPipeline:
    """Retrieves eligible items by a weighted sum of signals, and reranks the best of them.

    The other items follow the reranked candidates in retrieval order.

    Args:
        retriever: The signals and their weights.
        reranker: Without one, the weighted sum is the final score.
    """

    retriever: WeightedSumScorer
    reranker: NeuralReranker | None = None

    @classmethod
    def from_scorers(cls, **scorers: Scorer) -> RankingPipeline:
        """The pipeline that ranks by the plain sum of `scorers`."""
        return cls(WeightedSumScorer.from_scorers(**scorers))

    def rank(self, queries: QueryBatch, k: int, constraints: CandidateConstraints) -> RankedLists:
        """The best `k` items for each of `queries` that `constraints` allow."""

        def rank_restricted(queries: QueryBatch, constraints: CandidateConstraints) -> RankedLists:
            allowed_items = constraints.allowed_items
            assert allowed_items is not None
            return self.rank_candidates(
                queries, k, constraints, lambda _, rows: allowed_items[rows]
            )

        def rank_unrestricted(
            queries: QueryBatch, constraints: CandidateConstraints
        ) -> RankedLists:
            if (shared := constraints.shared_candidates) is None:
                return self._rank_catalogue(queries, k, constraints)
            return self.rank_candidates(
                queries, k, constraints, lambda batch, _: shared[np.zeros(len(batch.queries), int)]
            )

        return rank_by_mask(
            queries, constraints, constraints.is_restricted, rank_restricted, rank_unrestricted
        )

    def rank_candidates(
        self,
        queries: QueryBatch,
        k: int,
        constraints: CandidateConstraints,
        propose: Callable[[ScorerBatch, slice], sparse.csr_array],
        batch_size: int = DEFAULT_BATCH_SIZE,
    ) -> RankedLists:
        """As `rank`, among the items [b, items] that `propose` gives for a batch and its rows."""
        bias, caps = self.compute_bias(constraints), join_caps(constraints.caps)

        def rank_batch(batch: ScorerBatch, rows: slice) -> RankedLists:
            candidates = subtract_pairs(propose(batch, rows), constraints.excluded_items[rows])
            scores = CandidateScores.compute(batch, candidates, self.retriever.weights, bias)
            return self._select_top_k(scores, k, caps, constraints.boosts)

        batches = map_batches(rank_batch, self._get_scorers(), queries, batch_size)
        return RankedLists.concatenate(batches)

    def map_scores[Result](
        self,
        function: Callable[[np.ndarray, slice], Result],
        queries: QueryBatch,
        constraints: CandidateConstraints,
    ) -> list[Result]:
        """`function` of each batch's scores [b, items], and of its positions in `queries`.

        The scores are `rank`'s, but for a constant in each row. Of `constraints`, only the
        excluded items count, and score -inf.
        """
        bias = self.compute_bias(constraints)

        def score_batch(scores: CatalogueScores, rows: slice) -> Result:
            scores = scores.apply_weights(self.retriever.weights, bias)
            return function(self._add_adjustments(scores).to_dense(), rows)

        scorers = self._get_scorers()
        return map_catalogue_scores(score_batch, scorers, queries, constraints.excluded_items)

    def compute_ranks(
        self,
        queries: QueryBatch,
        targets: sparse.csr_array,
        excluded_items: sparse.csr_array,
        baselines: Mapping[str, Scorer] | None = None,
        alternative_weights: Sequence[SignalWeights] = (),
        removed_item_mask: np.ndarray | None = None,
    ) -> np.ndarray:
        """[rankings, targets]: each target's position in `rank`'s order, from 1, behind any tie.

        The first ranking is this pipeline's. The others share its products, and so cost little.

        Args:
            queries: Whom to rank for.
            targets: [B, items]. An item that is excluded or beyond the model's is UNRANKED.
            excluded_items: [B, items], what is left out of each query's ranking.
            baselines: Scorers that each give a further ranking, alone.
            alternative_weights: Of the signals and `baselines`. Each gives a further ranking.
            removed_item_mask: [items], what is left out of every ranking.
        """
        scorers = {**(baselines or {}), **self.retriever.signals}
        all_weights = [self.retriever.weights, *({name: 1.0} for name in baselines or ())]
        sums = [WeightedSumScorer(scorers, dict(w)) for w in (*all_weights, *alternative_weights)]
        biases = [each.compute_bias(queries.history.n_items) for each in sums]
        if removed_item_mask is not None:
            biases = [np.where(removed_item_mask, np.float32(-np.inf), bias) for bias in biases]
        used_names = {name for each in sums for name in each.get_used_scorers()}

        def rank_batch(unweighted: CatalogueScores, rows: slice) -> np.ndarray:
            rankings = [
                unweighted.apply_weights(each.weights, bias)
                for each, bias in zip(sums, biases, strict=True)
            ]
            rankings[0] = self._add_adjustments(rankings[0])
            batch_targets = targets[rows]
            return np.stack([scores.compute_ranks(batch_targets) for scores in rankings])

        used_names |= self._get_scorers().keys()
        scorers = {name: scorer for name, scorer in scorers.items() if name in used_names}
        return np.hstack(map_catalogue_scores(rank_batch, scorers, queries, excluded_items))

    def attribute_scores(
        self, queries: QueryBatch, pairs: sparse.csr_array, excluded_items: sparse.csr_array
    ) -> dict[str, np.ndarray]:
        """What each signal, and the reranker, adds to the score of each entry of `pairs`.

        Args:
            queries: Whom to score for.
            pairs: [B, items].
            excluded_items: [B, items]. They decide which items are the reranker's candidates.
        """
        scorers, weights = self._get_scorers(), self.retriever.weights
        names = [name for name in scorers if weights.get(name)]

        def score_batch(batch: ScorerBatch, rows: slice) -> np.ndarray:
            return batch.score_pairs(names, get_int32_structure(pairs[rows]))

        values = np.hstack(map_batches(score_batch, scorers, queries))
        terms = {n: np.float32(weights[n]) * row for n, row in zip(names, values, strict=True)}
        if not self.reranker:
            return terms
        bias = self.retriever.compute_bias(queries.history.n_items)

        def adjust_batch(scores: CatalogueScores, rows: slice) -> np.ndarray:
            candidates, adjustments, tail_adjustments = self._rerank(
                scores.apply_weights(weights, bias)
            )
            dense = np.repeat(tail_adjustments, len(bias) + 1, axis=1)  # the last column takes -1
            np.put_along_axis(dense, candidates.items, adjustments, axis=1)
            return dense[pairs[rows].tocoo().coords]

        batches = map_catalogue_scores(adjust_batch, scorers, queries, excluded_items)
        return terms | {RERANKER: np.concatenate(batches)}

    def compute_bias(self, constraints: CandidateConstraints) -> np.ndarray:
        """[items]: the per-item signals' sum, and -inf for what `constraints` exclude for all."""
        bias = self.retriever.compute_bias(len(constraints.excluded_item_mask))
        bias[constraints.excluded_item_mask] = -np.inf
        return bias

    def _rank_catalogue(
        self, queries: QueryBatch, k: int, constraints: CandidateConstraints
    ) -> RankedLists:
        bias, caps = self.compute_bias(constraints), join_caps(constraints.caps)
        if len(queries) == 1:
            batch, excluded = ScorerBatch(self._get_scorers(), queries), constraints.excluded_items
            row = SingleQueryScores.compute(batch, self.retriever.weights, bias, excluded.indices)
            return self._select_top_k(row, k, caps, constraints.boosts)

        def rank_batch(scores: CatalogueScores, _: slice) -> RankedLists:
            scores = scores.apply_weights(self.retriever.weights, bias)
            return self._select_top_k(scores, k, caps, constraints.boosts)

        return RankedLists.concatenate(
            map_catalogue_scores(
                rank_batch, self._get_scorers(), queries, constraints.excluded_items
            )
        )

    def _select_top_k(
        self,
        scores: BatchScores,
        k: int,
        caps: kernels.Caps | None,
        boosts: np.ndarray | None,
    ) -> RankedLists:
        boosted = scores if boosts is None else scores.add_bias(boosts)
        if not self.reranker:
            return boosted.retrieve_top_k(k, caps)
        candidates, adjustments, tail_adjustments = self._rerank(scores)
        if caps is None and boosts is None and k <= self.reranker.candidate_count:
            return RankedLists(candidates.items, candidates.scores + adjustments).sort(k)
        scores = boosted.add_adjustments(candidates.items, adjustments - tail_adjustments)
        lists = scores.retrieve_top_k(k, caps)
        return lists._replace(scores=lists.scores + tail_adjustments)

    def _add_adjustments(self, scores: CatalogueScores) -> CatalogueScores:
        """`scores` after any reranker, but for a constant in each row."""
        if not self.reranker:
            return scores
        candidates, adjustments, tail_adjustments = self._rerank(scores)
        return scores.add_adjustments(candidates.items, adjustments - tail_adjustments)

    def _rerank(self, scores: BatchScores) -> tuple[RankedLists, np.ndarray, np.ndarray]:
        """The candidates, their adjustments [B, n], and [B, 1] one that keeps the rest below."""
        assert self.reranker is not None
        candidates = scores.retrieve_top_k(self.reranker.candidate_count)
        adjustments = self.reranker.compute_adjustments(scores.batch, candidates.items)
        lowest = adjustments.min(axis=1, keepdims=True, where=candidates.items >= 0, initial=0)
        return candidates, adjustments, lowest

    def _get_scorers(self) -> dict[str, Scorer]:
        """The signals that retrieval or the reranker reads."""
        return self.retriever.get_used_scorers(self.reranker.input_names if self.reranker else ())


def rank_by_mask(
    queries: QueryBatch,
    constraints: CandidateConstraints,
    mask: np.ndarray,
    rank_masked: RankFunction,
    rank_others: RankFunction,
) -> RankedLists:
    """Ranks `queries` under `constraints`: by `rank_masked` in `mask`, else by `rank_others`."""
    if not mask.any():
        return rank_others(queries, constraints)
    if mask.all():
        return rank_masked(queries, constraints)
    masked, others = np.flatnonzero(mask), np.flatnonzero(~mask)
    items, scores = RankedLists.concatenate(
        rank(queries[positions], constraints[positions])
        for rank, positions in ((rank_masked, masked), (rank_others, others))
    )
    order = np.argsort(np.append(masked, others))
    return RankedLists(items[order], scores[order])
