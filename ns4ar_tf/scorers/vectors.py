"""The scorer of embeddings, whose query encoder pools the history's item vectors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from ns4ar_tf.data.events import Events
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.vocabulary import UNKNOWN
from ns4ar_tf.scorers.base import EPSILON, DenseScorer, compute_norms, get_position_weights
from ns4ar_tf.scorers.queries import QueryBatch


@dataclass(frozen=True, eq=False)
class Vectors(DenseScorer):
    """The inner product of the query's vector and the item's.

    A trained user has a vector of their own. Any other history pools its items' vectors, and the
    pool's direction is mapped to a query. Clicks that training did not see move a trained user as
    they move that query.

    Args:
        items: [items, d].
        users: [users, d], by the index of a trained user.
        pooling_weights: [items], how much an item counts in a pool; by default 1.
        places: [n, d] or [n, 1], multiplies the latest click's vector, that of the one before it,
            and so on. Earlier clicks do not count. By default each clicked item counts once.
        mapping: [d, d], from the pool's direction to the query.
        length: If given, every mapped query is scaled to this length.
        typical: [d], the query of an empty history; by default zero.
    """

    items: np.ndarray
    users: np.ndarray | None = None
    pooling_weights: np.ndarray | None = None
    places: np.ndarray | None = None
    mapping: np.ndarray | None = None
    length: float | None = None
    typical: np.ndarray | None = None

    def encode_queries(self, queries: QueryBatch) -> np.ndarray:
        """[B, d]: the vector of each of `queries`."""
        if self.users is None:
            return self.encode_histories(queries.history)
        history, learned_clicks = queries.history, queries.learned_clicks
        vectors = self.users[queries.user_indices]
        is_unknown = queries.user_indices == UNKNOWN
        rows = np.flatnonzero(is_unknown | (history.activity > np.diff(learned_clicks.indptr)))
        if len(rows):
            learned_vectors = self.encode_histories(
                Interactions.from_matrices(learned_clicks[rows])
            )
            residuals = np.where(is_unknown[rows, None], 0, vectors[rows] - learned_vectors)
            vectors[rows] = residuals + self.encode_histories(history.select_users(rows))
        return vectors

    def encode_histories(self, history: Interactions) -> np.ndarray:
        """[B, d] from the rows of `history` alone."""
        if self.places is None or history.events is None:
            pooled = self._weigh_clicks(history.clicks) @ self.items
        else:
            users, _, terms = self._weigh_positions(history.events)
            ones = (np.ones(len(users), np.float32), (users, np.arange(len(users))))
            pooled = sparse.csr_array(ones, shape=(history.n_users, len(users))) @ terms
        vectors = self._project(pooled, pooled)
        if self.typical is not None:
            vectors[~pooled.any(axis=1)] = self.typical
        return vectors

    def compute_click_contributions(self, history: Interactions, item: int) -> np.ndarray:
        """[items]: what each click of a one-row `history` adds to `item`'s score, when pooled."""
        if self.places is None or history.events is None:
            weights = self._weigh_clicks(history.clicks)
            clicks, terms = weights.indices, weights.data[:, None] * self.items[weights.indices]
        else:
            _, clicks, terms = self._weigh_positions(history.events)
        projected = self._project(terms, terms.sum(axis=0, keepdims=True))
        return np.bincount(clicks, projected @ self.items[item], history.n_items)

    def compute_score_deviations(self, vectors: np.ndarray) -> np.ndarray:
        """[B]: over the catalogue, for the query `vectors`. A deviation of 0 counts as 1."""
        variances = ((vectors @ self.covariance) * vectors).sum(axis=1)
        return np.sqrt(np.where(variances > 0, variances, 1))

    @cached_property
    def covariance(self) -> np.ndarray:
        """Of the item vectors."""
        centred = self.items - self.items.mean(axis=0)
        return centred.T @ centred / np.float32(len(centred))

    def _weigh_clicks(self, clicks: sparse.csr_array) -> sparse.csr_array:
        if self.pooling_weights is None:
            return clicks
        weights = self.pooling_weights[clicks.indices]
        return sparse.csr_array((weights, clicks.indices, clicks.indptr), shape=clicks.shape)

    def _weigh_positions(self, events: Events) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The user, the item and the weighted vector of each click that is recent enough."""
        assert self.places is not None
        later_counts, group_sizes = events.positions
        rows = later_counts < len(self.places)
        items = events.items[rows]
        weights = get_position_weights(self.places, later_counts[rows], group_sizes[rows])
        terms = self.items[items] * weights
        if self.pooling_weights is not None:
            terms *= self.pooling_weights[items, None]
        return events.users[rows], items, terms

    def _project(self, terms: np.ndarray, pooled: np.ndarray) -> np.ndarray:
        """`terms` under the linear map that takes `pooled`, their sum, to its query."""
        scale = compute_norms(pooled) + EPSILON
        if self.mapping is not None:
            terms, pooled = terms / scale @ self.mapping, pooled / scale @ self.mapping
            scale = np.float32(1)
        if self.length is not None:
            scale = (compute_norms(pooled) + EPSILON) / np.float32(self.length)
        return terms / scale
