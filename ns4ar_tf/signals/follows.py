"""What users click next to an item, in order of time."""

from typing import ClassVar

import numpy as np
from scipy import sparse

from ns4ar_tf.regions.similarity import limit_neighbours, prune_rows
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.signals.base import Signal
from ns4ar_tf.utils.kernels import compile_kernel
from ns4ar_tf.utils.sparse_products import CsrArrays

RECENCY_WEIGHTS = 1 / np.arange(1, 51, dtype=np.float32)  # the p-th latest click weighs 1/p
_MATRIX_ENTRIES, _NEIGHBOUR_RANGE = 6_000_000, (250, 500)
_WINDOW_SIZE = 7
_SOURCE_POWER, _TARGET_POWER = 0.5, 0.3


def get_neighbour_count(item_count: int) -> int:
    """The entries in a row of a signal's matrix. Fewer for a large `item_count`, to save space."""
    neighbours = int(np.clip(_MATRIX_ENTRIES // item_count, *_NEIGHBOUR_RANGE))
    return limit_neighbours(neighbours, item_count)


class Follows(Signal):
    """Two clicks that are g positions apart count 1/g forwards, and less backwards."""

    backward_weight: ClassVar[float] = 0.4
    position_weights: ClassVar[np.ndarray] = RECENCY_WEIGHTS

    def applies(self) -> bool:
        return self.data.events is not None

    def fit(self) -> ItemToItem:
        events, shape = self.data.events, (self.data.n_items, self.data.n_items)
        assert events is not None
        # Within a timestamp group the order is random, so that both directions count alike.
        items = events.items[events.shuffle_ties(np.random.default_rng(0))]
        click_counts = np.bincount(items, minlength=shape[0])
        arrays = _count_transitions(events.users, items, click_counts, self.backward_weight)
        matrix = sparse.csr_array(arrays[::-1], shape)
        clicks = np.maximum(click_counts, 1).astype(np.float32)
        matrix.data *= np.repeat(clicks**-_SOURCE_POWER, np.diff(matrix.indptr))
        matrix.data *= (clicks**-_TARGET_POWER)[matrix.indices]
        return ItemToItem(
            prune_rows(matrix, get_neighbour_count(shape[0])), places=self.position_weights, gain=8
        )


class ComesNext(Follows):
    """Forwards only, and mostly from the very last click."""

    backward_weight = 0.0
    position_weights = RECENCY_WEIGHTS[:8] ** 2


@compile_kernel
def _count_transitions(
    users: np.ndarray, items: np.ndarray, click_counts: np.ndarray, backward_weight: float
) -> CsrArrays:
    """Items × items, from the clicks in order. `click_counts` has each item's number of them."""
    item_count, capacity = len(click_counts), 0
    starts = np.zeros(item_count + 1, np.int64)
    for item in range(item_count):
        starts[item + 1] = starts[item] + click_counts[item]
        capacity += min(2 * _WINDOW_SIZE * click_counts[item], item_count)
    ends, positions_by_item = starts.copy(), np.empty(len(items), np.int64)
    for position in range(len(items)):
        positions_by_item[ends[items[position]]] = position
        ends[items[position]] += 1

    indptr, totals = np.zeros(item_count + 1, np.int32), np.zeros(item_count)
    columns, values, end = np.empty(capacity, np.int32), np.empty(capacity, np.float32), 0
    backward_gap = _WINDOW_SIZE if backward_weight else 0
    for item in range(item_count):
        for position in positions_by_item[starts[item] : starts[item + 1]]:
            first, last = max(position - backward_gap, 0), position + _WINDOW_SIZE
            for other in range(first, min(last + 1, len(items))):
                if users[other] == users[position] and items[other] != item:
                    if not totals[items[other]]:
                        columns[end], end = items[other], end + 1
                    weight = 1 if other > position else backward_weight
                    totals[items[other]] += weight / abs(other - position)
        for index in range(indptr[item], end):
            values[index], totals[columns[index]] = totals[columns[index]], 0
        indptr[item + 1] = end
    return indptr, columns[:end], values[:end]
