"""Arrays, sparse matrices and the queries' events as TensorFlow tensors, for the SavedModel."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from scipy import sparse

from ns4ar_tf.backend import tf
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import CLICK, IMPRESSION

_VARIABLES: WeakValueDictionary[tuple, tf.Variable] = WeakValueDictionary()


def make_variable(array: np.ndarray | None) -> tf.Variable:
    """`array` as a variable, because constants count against the graph file's limit of 2 GB.

    Equal numeric arrays share one variable, so a matrix that several scorers read is stored once.
    """
    if array is None or array.dtype == object:
        return None if array is None else tf.Variable(array, trainable=False)
    key = array.dtype, array.shape, hashlib.sha256(np.ascontiguousarray(array)).digest()
    if (variable := _VARIABLES.get(key)) is None:
        _VARIABLES[key] = variable = tf.Variable(array, trainable=False)
    return variable


class SparseEntries(NamedTuple):
    """A sparse matrix of B rows in coordinate form. Duplicate entries add up."""

    rows: tf.Tensor
    columns: tf.Tensor
    values: tf.Tensor

    def to_dense(self, shape: tf.Tensor) -> tf.Tensor:
        return tf.scatter_nd(tf.stack([self.rows, self.columns], 1), self.values, shape)

    def gather_values(self, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        """The matrix at each pair of `rows` and `columns`, without a dense copy."""
        keys = _encode_pairs(tf.concat([rows, self.rows], 0), tf.concat([columns, self.columns], 0))
        unique_keys, key_indices = tf.unique(keys)
        queried, stored = tf.split(key_indices, [tf.size(rows), tf.size(self.rows)])
        sums = tf.math.unsorted_segment_sum(self.values, stored, tf.size(unique_keys))
        return tf.gather(sums, queried)


class CsrMatrix(tf.Module):
    """A sparse matrix whose rows can be gathered."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        super().__init__()
        self.starts = make_variable(matrix.indptr.astype(np.int64))
        self.columns = make_variable(matrix.indices.astype(np.int32))
        self.values = make_variable(matrix.data.astype(np.float32))

    def gather_rows(self, rows: tf.Tensor) -> SparseEntries:
        rows, offsets = _expand_rows(self.starts, rows)
        return SparseEntries(
            rows, tf.gather(self.columns, offsets), tf.gather(self.values, offsets)
        )


@dataclass(frozen=True, eq=False)
class EventBatch:
    """The events of one type of B queries, sorted by row and time. It mirrors `Events`."""

    batch_size: tf.Tensor
    rows: tf.Tensor
    items: tf.Tensor
    times: tf.Tensor | None = None
    weights: tf.Tensor | None = None

    @cached_property
    def pair_weights(self) -> SparseEntries:
        """Each pair of a row and an item, with the total of its `weights`, or its event count."""
        keys, key_indices = tf.unique(_encode_pairs(self.rows, self.items))
        rows, items = tf.unstack(tf.bitcast(keys, tf.int32), 2, axis=1)
        weights = tf.ones_like(self.items, tf.float32) if self.weights is None else self.weights
        totals = tf.math.unsorted_segment_sum(weights, key_indices, tf.size(keys))
        return SparseEntries(rows, items, totals)

    @cached_property
    def distinct_pairs(self) -> SparseEntries:
        """1 for each pair of a row and an item that has an event."""
        return self.pair_weights._replace(values=tf.ones_like(self.pair_weights.values))

    @cached_property
    def positions(self) -> tuple[tf.Tensor, tf.Tensor]:
        """For each event: the count of its row's later events, and its timestamp group's size."""
        is_start = (self.rows != tf.roll(self.rows, 1, 0)) | (
            self.times != tf.roll(self.times, 1, 0)
        )
        groups = tf.cumsum(tf.cast(is_start, tf.int32))
        group_sizes = tf.math.bincount(groups)
        later_counts = self._row_ends - tf.gather(tf.cumsum(group_sizes), groups)
        return later_counts, tf.gather(group_sizes, groups)

    def compute_ages(self, reference_time: float | None) -> tf.Tensor:
        """The time from each event to `reference_time`, or with None to its row's latest event."""
        assert self.times is not None
        if reference_time is None:
            return tf.cast(tf.gather(self.times, self._row_ends - 1) - self.times, tf.float32)
        ages = tf.cast(reference_time - self.times, tf.float32)
        return tf.where(ages < 0, 0.0, ages)  # an undated event keeps NaN

    def gather_position_weights(self, weights: tf.Variable) -> tf.Tensor:
        """Each event's row of `weights`, as `get_position_weights` gives it."""
        later_counts, group_sizes = self.positions
        padded = tf.concat([weights, tf.zeros_like(weights[:1])], 0)
        cumulative = tf.cumsum(tf.cast(padded, tf.float64), exclusive=True)
        starts, ends = (
            tf.gather(cumulative, tf.minimum(counts, weights.shape[0]))
            for counts in (later_counts, later_counts + group_sizes)
        )
        sums = tf.cast(ends - starts, tf.float32)
        return tf.transpose(tf.transpose(sums) / tf.cast(group_sizes, tf.float32))

    @cached_property
    def _row_ends(self) -> tf.Tensor:
        return tf.gather(tf.cumsum(tf.math.bincount(self.rows)), self.rows)


class ExportedQueries(NamedTuple):
    """B known users, or B histories.

    Args:
        batch_size: B.
        get_events: The events of a type. Those of IMPRESSION are the pairs without a click.
        user_indices: [B], or None for histories.
    """

    batch_size: tf.Tensor
    get_events: Callable[[int], EventBatch]
    user_indices: tf.Tensor | None = None


class EventStore(tf.Module):
    """The known users' events, stored once for all scorers.

    Args:
        history: A row for each known user.
        event_types: The types that some scorer reads.
        reference_time: The time after which the events of a request's history are dated.
    """

    def __init__(
        self, history: Interactions, event_types: Collection[int], reference_time: float
    ) -> None:
        super().__init__()
        self.reference_time = reference_time
        self.columns = {str(code): _make_event_columns(history, code) for code in event_types}

    def select_users(self, user_indices: tf.Tensor) -> ExportedQueries:
        """The queries of the known users with `user_indices` [B]."""
        batch_size = tf.size(user_indices)

        def get_events(event_type: int) -> EventBatch:
            columns = dict(self.columns[str(event_type)])
            rows, offsets = _expand_rows(columns.pop("starts"), user_indices)
            values = {name: tf.gather(column, offsets) for name, column in columns.items()}
            return EventBatch(batch_size, rows, **values)

        return ExportedQueries(batch_size, cache(get_events), user_indices)

    def make_history_queries(self, items: tf.Tensor, event_types: tf.Tensor) -> ExportedQueries:
        """The queries of `items` and `event_types` [B, n], oldest first. A negative item pads."""
        batch_size, is_event = tf.shape(items)[0], items >= 0
        steps = tf.cumsum(tf.cast(is_event & (event_types != IMPRESSION), tf.float64), axis=1)

        @cache
        def get_events(event_type: int) -> EventBatch:
            indices = tf.cast(tf.where(is_event & (event_types == event_type)), tf.int32)
            rows, event_items = indices[:, 0], tf.gather_nd(items, indices)
            if event_type == IMPRESSION:
                is_shown = get_events(CLICK).distinct_pairs.gather_values(rows, event_items) == 0
                return EventBatch(batch_size, rows[is_shown], event_items[is_shown])
            return EventBatch(
                batch_size, rows, event_items, self.reference_time + tf.gather_nd(steps, indices)
            )

        return ExportedQueries(batch_size, get_events)


def _make_event_columns(history: Interactions, event_type: int) -> dict[str, tf.Variable]:
    if event_type == IMPRESSION:
        history, event_type = Interactions.from_matrices(history.shown), CLICK
    events = history.get_events(event_type)
    columns = {
        "starts": events.starts,
        "items": events.items,
        "times": events.times if history.has_timestamps else None,
        "weights": events.weights,
    }
    return {name: make_variable(array) for name, array in columns.items() if array is not None}


def _expand_rows(starts: tf.Variable, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For each entry of the CSR `rows`: its index in `rows`, and its offset in the columns."""
    offsets = tf.ragged.range(tf.gather(starts, rows), tf.gather(starts, rows + 1))
    return tf.cast(offsets.value_rowids(), tf.int32), offsets.flat_values


def _encode_pairs(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.stack([rows, columns], 1), tf.int64)
