"""The compiled loops of ranking. One query's scores stay in the cache while they are read."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numba import uint32

from ns4ar_tf.sparse_rows import CsrStructure
from ns4ar_tf.utils.kernels import compile_kernel
from ns4ar_tf.utils.sparse_products import CsrArrays

type Caps = tuple[CsrStructure, np.ndarray]  # each item's groups, and each group's capacity
_MIN_COLUMNS, _COLUMNS_PER_RESULT = 1000, 4  # of the matrix as which `select_top_k` reads scores
_MAX_BISECTIONS = 24
_FILTER_MASK = 2**15 - 1  # a table of this many bytes stays in the level-1 cache
_MAX_LINEAR_SCANS = 64  # for more targets, one binary search for each score is faster


class ScoreTerms(NamedTuple):
    """All that makes up the scores of B queries."""

    products: np.ndarray  # [dense scorers, B, items]
    dense_weights: np.ndarray
    bias: np.ndarray  # [items]
    sparse_scores: CsrArrays  # [sparse scorers × B, items]
    sparse_weights: np.ndarray
    excluded_items: CsrStructure  # [B, items]
    adjusted_items: np.ndarray  # [B, n], padded with -1
    adjustments: np.ndarray  # [B, n], from the reranker


@compile_kernel
def _compute_scores(terms: ScoreTerms, row: int, scores: np.ndarray) -> None:
    bias, is_initialized = terms.bias, False
    for scorer, weight in enumerate(terms.dense_weights):
        products = terms.products[scorer, row]
        if weight and is_initialized:
            for item in range(len(scores)):
                scores[item] += weight * products[item]
        elif weight:
            for item in range(len(scores)):
                scores[item] = bias[item] + weight * products[item]
            is_initialized = True
    if not is_initialized:
        for item in range(len(scores)):
            scores[item] = bias[item]
    _add_sparse_scores(terms.sparse_scores, terms.sparse_weights, terms.excluded_items, row, scores)
    for index, item in enumerate(terms.adjusted_items[row]):
        if item >= 0:
            scores[item] += terms.adjustments[row, index]


@compile_kernel
def _add_sparse_scores(
    stacked: CsrArrays, weights: np.ndarray, excluded: CsrStructure, row: int, scores: np.ndarray
) -> None:
    row_starts, columns, values = stacked
    for scorer, weight in enumerate(weights):
        stacked_row = scorer * (len(excluded[0]) - 1) + row
        if weight:
            for entry in range(row_starts[stacked_row], row_starts[stacked_row + 1]):
                scores[uint32(columns[uint32(entry)])] += weight * values[uint32(entry)]
    for item in excluded[1][excluded[0][row] : excluded[0][row + 1]]:
        scores[item] = -np.inf


@compile_kernel
def fill_scores(terms: ScoreTerms, scores: np.ndarray) -> None:
    """Fills `scores` [B, items] by `terms`."""
    for row in range(len(scores)):
        _compute_scores(terms, row, scores[row])


@compile_kernel
def select_top_k(terms: ScoreTerms, top_items: np.ndarray, top_scores: np.ndarray) -> None:
    """Fills each row of `top_items` and `top_scores` by `terms`, in no order.

    One query's scores are read as a matrix. A threshold that k of its column maxima reach bounds
    the k-th best score from below, so only about k columns are searched.
    """
    item_count, k = len(terms.bias), top_items.shape[1]
    width = min(item_count, _MIN_COLUMNS + _COLUMNS_PER_RESULT * k)
    padded_scores = np.full(item_count + width, -np.inf, np.float32)
    maxima, columns = np.empty(width, np.float32), np.empty(width, np.uint32)
    for row in range(len(top_items)):
        _compute_scores(terms, row, padded_scores[:item_count])
        maxima[:] = -np.inf
        for start in range(0, item_count, width):
            scores = padded_scores[start : start + width]
            for column in range(width):  # `max` compiles to a masked store, which is slow on AMD
                maxima[column] = np.maximum(maxima[column], scores[column])
        threshold, column_count = _find_threshold(maxima, k), 0
        for column in range(width):
            columns[column_count] = column
            column_count += not maxima[column] < threshold  # a NaN must not hide its column
        items, heap = top_items[row], top_scores[row]
        items[:], heap[:] = -1, -np.inf
        for start in range(0, item_count, width):
            scores = padded_scores[start : start + width]
            for column in columns[:column_count]:
                if scores[column] >= threshold and scores[column] > heap[0]:
                    _replace_heap_root(heap, items, scores[column], start + column)


@compile_kernel
def _find_threshold(scores: np.ndarray, k: int) -> np.float32:
    """A value that at least `k` of `scores` reach, and few more; -inf if none is found."""
    threshold, low, high = np.float32(-np.inf), np.float32(np.inf), np.float32(-np.inf)
    for score in scores:
        low, high = min(low, score if score > -np.inf else low), max(high, score)
    for _ in range(_MAX_BISECTIONS):
        middle = np.float32(low / 2 + high / 2)
        count = _count_reaching(scores, middle)
        if count < k:
            high = middle
        else:
            threshold = low = middle
            if count <= k + k // 8:
                break
    return threshold


@compile_kernel
def _count_reaching(scores: np.ndarray, threshold: np.float32) -> int:
    count = uint32(0)  # as wide as a score, so that the loop vectorises
    for index in range(len(scores)):
        count = uint32(count + (scores[index] >= threshold))
    return count


@compile_kernel
def select_top_reached(
    stacked: CsrArrays, weights: np.ndarray, bias: np.ndarray, excluded: CsrStructure, k: int
) -> np.ndarray:
    """[B, k] in no order: the best of `stacked`, by `weights` and `bias`, not `excluded`."""
    (row_starts, columns, _), row_count = stacked, len(excluded[0]) - 1
    top_items, heap = np.full((row_count, k), -1, np.int32), np.empty(k, np.float32)
    sums, scores = np.zeros(len(bias), np.float32), np.empty(len(bias) + 1, np.float32)
    reached_items = np.empty(len(scores), np.int32)
    for row, items in enumerate(top_items):
        _add_sparse_scores(stacked, weights, excluded, row, sums)
        count = 0
        for stacked_row in range(row, len(row_starts) - 1, row_count):
            for item in columns[row_starts[stacked_row] : row_starts[stacked_row + 1]]:
                total, sums[uint32(item)] = sums[uint32(item)], 0  # so no item is offered twice
                reached_items[uint32(count)] = item
                scores[uint32(count)] = total + bias[uint32(item)]
                count += total != 0
        for item in excluded[1][excluded[0][row] : excluded[0][row + 1]]:
            sums[item] = 0
        threshold, heap[:] = _find_threshold(scores[:count], k), -np.inf
        for index in range(count):
            if scores[index] >= threshold and scores[index] > heap[0]:
                _replace_heap_root(heap, items, scores[index], reached_items[index])
    return top_items


@compile_kernel
def _replace_heap_root(scores: np.ndarray, items: np.ndarray, score: float, item: int) -> None:
    """In a min-heap. `item` exceeds all of `items`, and so loses their ties."""
    index = 0
    while 2 * index + 1 < len(scores):
        child = 2 * index + 1
        if child + 1 < len(scores):
            left, right = scores[child], scores[child + 1]
            child += (right < left) | ((right == left) & (items[child + 1] > items[child]))
        if score <= scores[child]:
            break
        scores[index], items[index], index = scores[child], items[child], child
    scores[index], items[index] = score, item


@compile_kernel
def count_ranks(terms: ScoreTerms, targets: CsrStructure, unranked: int) -> np.ndarray:
    """The rank of each of `targets` by `terms`, behind every tie; `unranked` if it is excluded."""
    scores = np.empty(len(terms.bias), np.float32)
    ranks = np.empty(len(targets[1]), np.int32)
    for row in range(len(targets[0]) - 1):
        _compute_scores(terms, row, scores)
        start, count = targets[0][row], targets[0][row + 1] - targets[0][row]
        target_scores = np.full(count, -np.inf, np.float32)
        for index, item in enumerate(targets[1][start : start + count]):
            if item < len(scores):
                target_scores[index], scores[item] = scores[item], -np.inf
        order = np.argsort(target_scores, kind="mergesort")
        higher_counts = _count_reaching_each(scores, target_scores[order])
        for position, index in enumerate(order):
            rank = higher_counts[position] + count - position
            ranks[start + index] = rank if target_scores[index] > -np.inf else unranked
    return ranks


@compile_kernel
def _count_reaching_each(scores: np.ndarray, sorted_thresholds: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(sorted_thresholds) + 1, np.int32)
    if len(sorted_thresholds) > _MAX_LINEAR_SCANS:
        for score in scores:
            counts[np.searchsorted(sorted_thresholds, score, side="right")] += 1
        return (len(scores) - np.cumsum(counts)).astype(np.int32)
    for index, threshold in enumerate(sorted_thresholds):
        counts[index] = _count_reaching(scores, threshold)
    return counts


@compile_kernel
def gather_entries(
    matrix: CsrStructure, values: np.ndarray, column_count: int, pairs: CsrStructure
) -> np.ndarray:
    """The `values` of `matrix`, which has `column_count` columns in any order, at `pairs`."""
    result, row_values = np.empty(len(pairs[1]), np.float32), np.empty(column_count, np.float32)
    may_be_read = np.zeros(_FILTER_MASK + 1, np.bool_)  # by the low bits of a column
    row_starts, matrix_columns = matrix
    for row in range(len(pairs[0]) - 1):
        columns = pairs[1][pairs[0][row] : pairs[0][row + 1]]
        for column in columns:  # an earlier row's values stay in the other columns
            row_values[column], may_be_read[column & _FILTER_MASK] = 0, True
        for entry in range(uint32(row_starts[row]), uint32(row_starts[row + 1])):
            if may_be_read[matrix_columns[entry] & _FILTER_MASK]:
                row_values[matrix_columns[entry]] = values[entry]
        for index, column in enumerate(columns):
            result[pairs[0][row] + index] = row_values[column]
            may_be_read[column & _FILTER_MASK] = False
    return result


@partial(compile_kernel, fastmath=True)
def gather_products(queries: np.ndarray, items: np.ndarray, pairs: CsrStructure) -> np.ndarray:
    """The inner products of `queries` and `items` at `pairs`."""
    result = np.empty(len(pairs[1]), np.float32)
    for row in range(len(pairs[0]) - 1):
        for index in range(pairs[0][row], pairs[0][row + 1]):
            vector, total = items[pairs[1][index]], np.float32(0)
            for axis in range(len(vector)):
                total += queries[row, axis] * vector[axis]
            result[index] = total
    return result


@compile_kernel
def select_capped_top_k(
    terms: ScoreTerms, caps: Caps, top_items: np.ndarray, top_scores: np.ndarray
) -> None:
    """As `select_top_k`, but skips each item that has a full group in `caps`."""
    scores = np.empty(len(terms.bias), np.float32)
    items = np.arange(len(scores), dtype=np.int32)
    for row in range(len(top_items)):
        _compute_scores(terms, row, scores)
        _select_under_caps(scores, items, caps, top_items[row], top_scores[row])


@compile_kernel
def select_top_candidates(
    pairs: CsrStructure,
    scores: np.ndarray,
    caps: Caps,
    top_items: np.ndarray,
    top_scores: np.ndarray,
) -> None:
    """As `select_capped_top_k`, among the sorted `pairs` alone. It overwrites their `scores`."""
    for row in range(len(top_items)):
        start, end = pairs[0][row], pairs[0][row + 1]
        _select_under_caps(
            scores[start:end], pairs[1][start:end], caps, top_items[row], top_scores[row]
        )


@compile_kernel
def _select_under_caps(
    scores: np.ndarray, items: np.ndarray, caps: Caps, top_items: np.ndarray, top_scores: np.ndarray
) -> None:
    """Walks down the ranking in rounds. Each finds the best items whose groups have capacity."""
    (row_starts, groups), capacities = caps[0], caps[1].copy()
    top_items[:], top_scores[:], count = -1, -np.inf, 0
    while count < len(top_items):
        heap = np.full(len(top_items) - count, -np.inf, np.float32)
        indices = np.full(len(heap), -1, np.int32)
        for index in range(len(scores)):
            if scores[index] > heap[0] and _has_capacity(
                row_starts, groups, capacities, items[index]
            ):
                _replace_heap_root(heap, indices, scores[index], index)
        for index in _drain_heap(heap, indices):
            if index < 0:
                return
            item = items[index]
            if _has_capacity(row_starts, groups, capacities, item):
                top_items[count], top_scores[count] = item, scores[index]
                count += 1
                for group in groups[row_starts[item] : row_starts[item + 1]]:
                    capacities[group] -= 1
            scores[index] = -np.inf


@compile_kernel
def _has_capacity(
    row_starts: np.ndarray, groups: np.ndarray, capacities: np.ndarray, item: int
) -> bool:
    has_capacity = True
    for entry in range(row_starts[item], row_starts[item + 1]):
        has_capacity &= capacities[groups[entry]] > 0
    return has_capacity


@compile_kernel
def _drain_heap(scores: np.ndarray, items: np.ndarray) -> np.ndarray:
    """`items` from the best to the worst."""
    ordered = np.empty_like(items)
    for index in range(len(items) - 1, -1, -1):
        ordered[index] = items[0]
        _replace_heap_root(scores, items, np.float32(np.inf), 0)
    return ordered
