"""The scorers as TensorFlow operations, for the SavedModel.

A known user's vectors are computed at export, and everything else in the graph.
"""

from collections.abc import Mapping

import numpy as np
from scipy import sparse

from ns4ar_tf.backend import tf
from ns4ar_tf.data.table import CLICK, IMPRESSION
from ns4ar_tf.ranking.flattening import encode_in_batches
from ns4ar_tf.scorers.attributes import AttributeVectors
from ns4ar_tf.scorers.base import EPSILON, Scorer
from ns4ar_tf.scorers.item_to_item import ItemToGroup, ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.scorers.sequence import SequenceScorer
from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.serving.export.tensors import (
    CsrMatrix,
    EventBatch,
    ExportedQueries,
    SparseEntries,
    make_variable,
)


class ExportedPerItem(tf.Module):
    """`scorer`, as an input of the reranker. Retrieval has it in its bias."""

    def __init__(self, scorer: PerItem, _: QueryBatch) -> None:
        super().__init__()
        self.scores = make_variable(scorer.scores.astype(np.float32))

    def score_pairs(self, queries: ExportedQueries, rows: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.scores, items)


class ExportedDenseScorer(tf.Module):
    """Scores by the inner product of the query's vector and the row of `self.items`."""

    def encode_users(self, user_indices: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.users, user_indices)

    def encode_histories(self, clicks: EventBatch) -> tf.Tensor:
        raise NotImplementedError

    def encode_queries(self, queries: ExportedQueries) -> tf.Tensor:
        if queries.user_indices is None or self.users is None:
            return self.encode_histories(queries.get_events(CLICK))
        return self.encode_users(queries.user_indices)

    def score_vectors(self, vectors: tf.Tensor) -> tf.Tensor:
        return tf.matmul(vectors, self.items, transpose_b=True)

    def compute_scores(self, queries: ExportedQueries) -> tf.Tensor:
        return self.score_vectors(self.encode_queries(queries))

    def score_pairs(self, queries: ExportedQueries, rows: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
        vectors = tf.gather(self.encode_queries(queries), rows)
        return tf.reduce_sum(vectors * tf.gather(self.items, items), 1)


class ExportedVectors(ExportedDenseScorer):
    """`scorer` for the known `users` and for histories."""

    def __init__(self, scorer: Vectors, users: QueryBatch) -> None:
        super().__init__()
        # Without trained user vectors, a known user's stored clicks are pooled on each request.
        has_users = scorer.users is not None
        self.users = make_variable(encode_in_batches(scorer, users) if has_users else None)
        self.items = make_variable(scorer.items)
        self.pooling_weights = make_variable(scorer.pooling_weights)
        self.position_weights = make_variable(scorer.places) if users.history.events else None
        self.mapping, self.default_vector = map(make_variable, (scorer.mapping, scorer.typical))
        self.covariance, self.length = make_variable(scorer.covariance), scorer.length

    def encode_histories(self, clicks: EventBatch) -> tf.Tensor:
        if self.position_weights is None:
            rows, items, _ = clicks.distinct_pairs
            terms = tf.gather(self.items, items)
        else:
            rows, items = clicks.rows, clicks.items
            weights = clicks.gather_position_weights(self.position_weights)
            terms = tf.gather(self.items, items) * weights
        if self.pooling_weights is not None:
            terms *= tf.gather(self.pooling_weights, items)[:, None]
        pooled = tf.math.unsorted_segment_sum(terms, rows, clicks.batch_size)
        vectors = _normalize_rows(pooled)
        if self.mapping is not None:
            vectors = tf.matmul(vectors, self.mapping)
        if self.length is not None:
            vectors = self.length * _normalize_rows(vectors)
        if self.default_vector is None:
            return vectors
        return tf.where(tf.reduce_any(pooled != 0, 1, keepdims=True), vectors, self.default_vector)

    def compute_score_deviations(self, vectors: tf.Tensor) -> tf.Tensor:
        return _compute_deviations(tf.reduce_sum(tf.matmul(vectors, self.covariance) * vectors, 1))


class ExportedSequenceScorer(ExportedDenseScorer):
    """`scorer` for the known `users` and for histories. It traces the scorer's own encoder."""

    def __init__(self, scorer: SequenceScorer, users: QueryBatch) -> None:
        super().__init__()
        self.users = make_variable(encode_in_batches(scorer, users))
        self.items = make_variable(scorer.items)
        self.parameters = {name: make_variable(array) for name, array in scorer.parameters.items()}
        self.encode_vectors, self.max_length = scorer.encode_vectors, scorer.max_length

    def encode_histories(self, clicks: EventBatch) -> tf.Tensor:
        positions, _ = clicks.positions
        is_recent = positions < self.max_length
        indices = tf.stack([clicks.rows, positions], 1)[is_recent]
        shape = [clicks.batch_size, self.max_length]
        sequences = tf.scatter_nd(indices, clicks.items[is_recent] + 1, shape) - 1
        vectors = tf.gather(self.items, tf.maximum(sequences, 0))
        mask = tf.cast(sequences >= 0, tf.float32)
        parameters = {name: tf.convert_to_tensor(value) for name, value in self.parameters.items()}
        return self.encode_vectors(tf.experimental.numpy, parameters, vectors, mask)


class ExportedAttributeVectors(ExportedDenseScorer):
    """`scorer` for `users`, or for the users with these features. A history has no attributes."""

    def __init__(self, scorer: AttributeVectors, users: QueryBatch | sparse.csr_array) -> None:
        super().__init__()
        self.users = CsrMatrix(
            users.history.user_features if isinstance(users, QueryBatch) else users
        )
        self.items = make_variable(scorer.items)
        self.feature_vectors = make_variable(scorer.feature_vectors)

    def encode_users(self, user_indices: tf.Tensor) -> tf.Tensor:
        rows, features, values = self.users.gather_rows(user_indices)
        terms = tf.gather(self.feature_vectors, features) * values[:, None]
        return tf.math.unsorted_segment_sum(terms, rows, tf.size(user_indices))

    def encode_histories(self, clicks: EventBatch) -> tf.Tensor:
        return tf.zeros([clicks.batch_size, self.items.shape[1]])


class ExportedItemToItem(tf.Module):
    """`scorer` for the known `users` and for histories."""

    def __init__(self, scorer: ItemToItem, users: QueryBatch) -> None:
        super().__init__()
        history, reads_impressions = users.history, scorer.source == "shown"
        self.event_type = IMPRESSION if reads_impressions else CLICK
        if scorer.event_name is not None and not reads_impressions:
            self.event_type = history.event_types[scorer.event_name]
        self.is_timed = history.has_timestamps and not reads_impressions
        self.position_weights = make_variable(scorer.places) if self.is_timed else None
        self.mean_life = float(scorer.mean_life or 0) if self.is_timed else 0
        self.reference_time = scorer.reference_time
        self.uses_weights = scorer.uses_weights and not reads_impressions
        self.has_weights = history.table.weights is not None
        self.matrix = None if scorer.matrix is None else CsrMatrix(scorer.matrix)
        self.column_count = history.n_items if scorer.matrix is None else scorer.matrix.shape[1]
        self.groups = make_variable(scorer.groups) if isinstance(scorer, ItemToGroup) else None
        self.item_scale, self.spread_of = make_variable(scorer.item_scale), scorer.spread_of
        self.standardized, self.gain = scorer.standardized, scorer.gain
        self.fitted_item_count = scorer.fitted_item_count

    def compute_scores(self, queries: ExportedQueries) -> tf.Tensor:
        sums = self._compute_sums(queries).to_dense([queries.batch_size, self.column_count])
        if self.item_scale is not None:
            sums *= self.item_scale
        if self.standardized:
            sums /= _compute_deviations(
                tf.math.reduce_variance(sums[:, : self.fitted_item_count], 1)
            )
        return self._apply_gain(sums)

    def score_pairs(self, queries: ExportedQueries, rows: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
        columns = items if self.groups is None else tf.gather(self.groups, items)
        if self.standardized:  # the deviation needs every column
            return tf.gather_nd(self.compute_scores(queries), tf.stack([rows, columns], 1))
        sums = self._compute_sums(queries).gather_values(rows, columns)
        if self.item_scale is not None:
            sums *= tf.gather(self.item_scale, columns)
        return self._apply_gain(sums)

    def _weigh_history(self, events: EventBatch) -> SparseEntries:
        if self.uses_weights and self.has_weights and not self.is_timed:
            totals = events.pair_weights  # without timestamps, repeats merge into one event
            return totals._replace(values=tf.sqrt(totals.values))
        is_by_event = self.position_weights is not None or self.mean_life or self.uses_weights
        if not (self.is_timed and is_by_event):
            return events.distinct_pairs
        weights = tf.ones_like(events.items, tf.float32)
        if self.uses_weights and events.weights is not None:
            weights *= tf.sqrt(events.weights)
        if self.position_weights is not None:
            weights *= events.gather_position_weights(self.position_weights)
        if self.mean_life:
            weights *= tf.exp(events.compute_ages(self.reference_time) / -self.mean_life)
        return SparseEntries(events.rows, events.items, tf.where(weights > 0, weights, 0.0))

    def _compute_sums(self, queries: ExportedQueries) -> SparseEntries:
        entries = self._weigh_history(queries.get_events(self.event_type))
        if self.matrix is None:
            return entries
        sources, columns, similarities = self.matrix.gather_rows(entries.columns)
        values = similarities * tf.gather(entries.values, sources)
        return SparseEntries(tf.gather(entries.rows, sources), columns, values)

    def _apply_gain(self, sums: tf.Tensor) -> tf.Tensor:
        return sums if self.gain is None else tf.math.log1p(float(self.gain) * sums)


_EXPORTED_CLASSES = {
    PerItem: ExportedPerItem,
    Vectors: ExportedVectors,
    SequenceScorer: ExportedSequenceScorer,
    AttributeVectors: ExportedAttributeVectors,
    ItemToItem: ExportedItemToItem,
    ItemToGroup: ExportedItemToItem,
}


class ExportedScorers(tf.Module):
    """`scorers` for the known `users` and for histories. It mirrors `ScorerBatch`."""

    def __init__(self, scorers: Mapping[str, Scorer], users: QueryBatch) -> None:
        super().__init__()
        self.scorers = {
            name: _EXPORTED_CLASSES[type(scorer)](scorer, users) for name, scorer in scorers.items()
        }

    def get_event_types(self) -> set[int]:
        """The event types that the scorers read of a known user."""
        scorers = self.scorers.values()
        pools_clicks = any(isinstance(s, ExportedVectors) and s.users is None for s in scorers)
        event_types = {s.event_type for s in scorers if isinstance(s, ExportedItemToItem)}
        return event_types | {CLICK} if pools_clicks else event_types

    def compute_scores(self, name: str, queries: ExportedQueries) -> tf.Tensor:
        """[B, items]: the scorer `name` for `queries`."""
        scores = self.scorers[name].compute_scores(queries)
        deviations = self._compute_spread(name, queries)
        return scores if deviations is None else scores * deviations

    def score_pairs(
        self, name: str, queries: ExportedQueries, rows: tf.Tensor, items: tf.Tensor
    ) -> tf.Tensor:
        """The scorer `name` for each pair of `rows`, which index `queries`, and `items`."""
        scores = self.scorers[name].score_pairs(queries, rows, items)
        deviations = self._compute_spread(name, queries)
        return scores if deviations is None else scores * tf.gather(deviations[:, 0], rows)

    def _compute_spread(self, name: str, queries: ExportedQueries) -> tf.Tensor | None:
        """[B, 1]: the deviations of the scorer that `name` has as its `spread_of`, if any."""
        other = self.scorers.get(getattr(self.scorers[name], "spread_of", None) or "")
        if not isinstance(other, ExportedVectors):
            return None
        return other.compute_score_deviations(other.encode_queries(queries))


def _normalize_rows(vectors: tf.Tensor) -> tf.Tensor:
    return vectors / (tf.norm(vectors, axis=1, keepdims=True) + EPSILON)


def _compute_deviations(variances: tf.Tensor) -> tf.Tensor:
    """[B, 1] standard deviations, with 1 for a variance of 0."""
    return tf.sqrt(tf.where(variances > 0, variances, 1))[:, None]
