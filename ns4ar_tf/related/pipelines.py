"""The ranking pipeline of each relation. A query's history is one item, or the items of a cart."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import get_row_indices
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.related.baskets import make_basket_matrix
from ns4ar_tf.related.cooccurrence import Cooccurrence
from ns4ar_tf.scorers.base import EPSILON, DenseScorer, compute_norms
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch

_COLD_DUPLICATE_SCORE = 0.4  # of a neighbour without clicks whose features equal the query's
_COMPLEMENT_USER_WEIGHT = 0.3  # of shared users, beside 1 for shared baskets
_TIE_BREAKER_WEIGHT = 1e-6
_PROXY_COUNT = 10  # of the clicked items whose complements an item without clicks gets


@dataclass(frozen=True, eq=False)
class RelatedItems:
    """An item's support is clicks / (clicks + `half_support`), the confidence in its vector.

    Args:
        data: The events that the model learned from.
        vectors: [items, d], or None for a run without a graph model.
        features: [items, features] in rows of length 1 or 0, or None without an item table.
        half_support: The click count at which the support is 0.5.
        cooccurrence_weight: The weight of shared users in `similar_pipeline`.
    """

    data: Interactions
    vectors: np.ndarray | None
    features: sparse.csr_array | None
    half_support: float
    cooccurrence_weight: float

    @cached_property
    def is_isolated(self) -> np.ndarray:
        """Whether each item has neither clicks nor features."""
        is_cold = self.data.popularity == 0
        return is_cold if self.features is None else is_cold & (np.diff(self.features.indptr) == 0)

    @cached_property
    def similar_pipeline(self) -> RankingPipeline:
        """Ranks by shared users, by the vectors' cosine, and by features where support is low."""
        scorer = _FunctionScorer(function=self._score_users_and_features)
        if self.vectors is None:
            return RankingPipeline.from_scorers(sparse=scorer, popularity=self._tie_breaker)
        unit_vectors = self.vectors / np.maximum(compute_norms(self.vectors), EPSILON)
        shrunk_vectors = unit_vectors * self._support[:, None]
        query_vectors = unit_vectors if self.features is None else shrunk_vectors
        cosine = _MeanVectorScorer(shrunk_vectors, query_vectors)
        return RankingPipeline.from_scorers(sparse=scorer, cosine=cosine)

    @cached_property
    def complementary_pipeline(self) -> RankingPipeline:
        """Ranks by shared baskets, and with a lower weight by shared users."""
        shared_baskets = Cooccurrence(make_basket_matrix(self.data))

        def score_complements(queries: sparse.csr_array) -> sparse.csr_array:
            queries = self._add_proxies(queries)
            user_scores = self._shared_users.score_items(queries * _COMPLEMENT_USER_WEIGHT)
            return shared_baskets.score_items(queries) + user_scores

        scorer = _FunctionScorer(function=score_complements)
        return RankingPipeline.from_scorers(sparse=scorer, popularity=self._tie_breaker)

    @cached_property
    def _support(self) -> np.ndarray:
        click_counts = self.data.popularity
        return (click_counts / (click_counts + self.half_support + EPSILON)).astype(np.float32)

    @cached_property
    def _tie_breaker(self) -> PerItem:
        """Orders the items without any evidence by popularity."""
        user_shares = self.data.popularity / self.data.n_users
        return PerItem((_TIE_BREAKER_WEIGHT * user_shares).astype(np.float32))

    @cached_property
    def _shared_users(self) -> Cooccurrence:
        return Cooccurrence(self.data.clicks)

    @cached_property
    def _items_by_feature(self) -> sparse.csr_array:
        assert self.features is not None
        return self.features.T.tocsr()

    def _compute_feature_cosines(self, items: np.ndarray) -> sparse.csr_array:
        """[len(items), items]."""
        assert self.features is not None
        return self.features[items] @ self._items_by_feature

    def _score_users_and_features(self, queries: sparse.csr_array) -> sparse.csr_array:
        scores = sparse.csr_array(queries.shape, dtype=np.float32)
        if self.cooccurrence_weight:
            scores = self._shared_users.score_items(queries * self.cooccurrence_weight)
        if self.features is None:
            return scores
        # Features grow with a query's best score, or no item without clicks could reach its list.
        scales = 1 + scores.max(axis=1).toarray()
        return scores + self._score_features(sparse.diags_array(scales, format="csr") @ queries)

    def _score_features(self, queries: sparse.csr_array) -> sparse.csr_array:
        """[B, items]: the features' cosine, weighted by the query item's lack of support.

        Its cube is weighted by the neighbour's lack of support, so that only nearly equal features
        promote an item without clicks.
        """
        items = np.unique(queries.indices)
        cosines = self._compute_feature_cosines(items)
        query_support = self._support[items][get_row_indices(cosines)]
        neighbour_support = self._support[cosines.indices]
        cosines.data *= (
            neighbour_support * (1 - query_support)
            + (1 - neighbour_support) * _COLD_DUPLICATE_SCORE * cosines.data**2
        )
        return queries[:, items] @ cosines

    def _add_proxies(self, queries: sparse.csr_array) -> sparse.csr_array:
        """`queries`, with each cold item's weight spread over the most similar clicked items."""
        items = np.unique(queries.indices[self.data.popularity[queries.indices] == 0])
        if self.features is None or not len(items):
            return queries
        proxies = self._compute_feature_cosines(items)
        proxies.data *= self._support[proxies.indices]
        for weights in np.split(proxies.data, proxies.indptr[1:-1]):
            weights[np.argsort(-weights, kind="stable")[_PROXY_COUNT:]] = 0
            weights /= weights.sum() + EPSILON
        return queries + queries[:, items] @ proxies


@dataclass(frozen=True, eq=False)
class _MeanVectorScorer(DenseScorer):
    """The inner product of `items` and the mean of the `query_vectors` of a query's items."""

    items: np.ndarray
    query_vectors: np.ndarray

    def encode_queries(self, queries: QueryBatch) -> np.ndarray:
        return _get_mean_weights(queries.history) @ self.query_vectors


@dataclass(frozen=True, eq=False)
class _FunctionScorer(ItemToItem):
    """Has a `function` from item weights [B, items] to scores [B, items] in place of a matrix."""

    function: Callable[[sparse.csr_array], sparse.csr_array] = field(kw_only=True)

    def score_histories(self, history: Interactions) -> sparse.csr_array:
        return self.function(_get_mean_weights(history))


def _get_mean_weights(history: Interactions) -> sparse.csr_array:
    """[B, items], with 1 / n for each of a query's n items."""
    weights = history.clicks.copy()
    weights.data /= history.activity.repeat(history.activity)
    return weights
