"""Algorithms 1 and 2 on the graph's sparse matrix. `reference.py` defines the result."""

import numpy as np
from numba import uint32, uint64

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.regions.settings import QueueSettings
from ns4ar_tf.regions.similarity import cap_rows, compute_item_similarity, make_sort_keys
from ns4ar_tf.sparse_rows import CsrStructure, get_csr_structure
from ns4ar_tf.utils.kernels import compile_kernel

_TRACKED_ITEMS_PER_SLOT, _MAX_TRACKED_ITEMS = 2, 4096  # the most popular: see `_mark_two_hops`
_EXPECTED_ITEMS_PER_SLOT = 8  # sets the initial capacity of the search's buffers


class SparseEngine:
    """Orders each user's unclicked items by hop, then affinity, popularity and index.

    Args:
        data: The training interactions.
        settings: The similarity and queue settings.
    """

    def __init__(self, data: Interactions, settings: QueueSettings) -> None:
        self.width = settings.get_queue_width(data.n_items)
        self._popular_items = np.argsort(-data.popularity, kind="stable").astype(np.int32)
        self._popularity_rank = np.argsort(self._popular_items).astype(np.int32)
        self._similarity = compute_item_similarity(data, settings)
        self._clicks = data.clicks
        self._to_items = cap_rows(data.clicks, settings.hub_cap)
        self._to_users = cap_rows(data.clickers, settings.hub_cap)
        self._affinity_implies_hop_3 = settings.similarity != "adasim"
        tracked_count = min(_TRACKED_ITEMS_PER_SLOT * self.width, _MAX_TRACKED_ITEMS)
        to_tracked = self._to_items[:, self._popular_items[:tracked_count]]
        self._two_hop_bits = _mark_two_hops(
            get_csr_structure(self._to_users), get_csr_structure(to_tracked), to_tracked.shape[1]
        )

    def compute_queues(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the items [B, width], their affinities [B, width] and the queue lengths [B].

        Args:
            users: [B] user indices.
        """
        items, affinities, bounds, layers = _search_layers(
            np.asarray(users, np.int32),
            *(get_csr_structure(edges) for edges in (self._clicks, self._to_items, self._to_users)),
            self._popular_items,
            self._two_hop_bits,
            get_csr_structure(self._similarity),
            self._similarity.data,
            self.width,
            self._affinity_implies_hop_3,
        )
        keys = make_sort_keys(
            affinities.view(np.int32), _take_elements(self._popularity_rank, items)
        )
        for start, stop, capacity in layers.tolist():  # Numba's sort is many times slower
            if stop - start > capacity:
                keys[start:stop].partition(capacity)
            keys[start : min(stop, start + capacity)].sort()
        lengths = np.minimum(np.diff(bounds), self.width).astype(np.int32)
        return *_decode_keys(keys, bounds, lengths, self._popular_items, self.width), lengths


@compile_kernel
def _decode_keys(
    keys: np.ndarray, starts: np.ndarray, lengths: np.ndarray, popular_items: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the items and affinities [B, width] of the `lengths` sort keys from `starts`."""
    items = np.full((len(lengths), width), popular_items[0], np.int32)
    affinity_bits = np.zeros(items.shape, np.int32)
    for row, length in enumerate(lengths):
        for rank, key in enumerate(keys[starts[row] : starts[row] + length]):
            items[row, rank], affinity_bits[row, rank] = popular_items[uint32(key)], -(key >> 32)
    return items, affinity_bits.view(np.float32)


@compile_kernel
def _take_elements(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`array[indices]`, without NumPy's conversion of `indices` to 64 bits."""
    result = np.empty(len(indices), array.dtype)
    for position, index in enumerate(indices):
        result[position] = array[uint32(index)]
    return result


@compile_kernel
def _assign_elements(array: np.ndarray, indices: np.ndarray, value: int) -> None:
    """`array[indices] = value`, which Numba compiles slowly and into a slower loop."""
    for index in indices:
        array[uint32(index)] = value


@compile_kernel
def _expand_frontier(
    frontier: np.ndarray, edges: CsrStructure, visited: np.ndarray, output: np.ndarray, count: int
) -> int:
    """Algorithm 2: append unvisited neighbours to `output[:count]`; return the new count."""
    indptr, indices = edges
    for node in frontier:
        for neighbour in indices[indptr[node] : indptr[node + 1]]:
            # Branchless: always write, and advance the count only for an unvisited node.
            output[uint32(count)] = neighbour
            count += 1 - visited[uint32(neighbour)]
            visited[uint32(neighbour)] = 1
    return count


@compile_kernel
def _mark_two_hops(
    to_users: CsrStructure, to_tracked: CsrStructure, tracked_count: int
) -> np.ndarray:
    """Return a bit set for each item: which of the most popular items share a user with it.

    The union of these sets over a layer of items gives the next such layer, at far less cost than
    visiting the users between them. `to_tracked` is users × the first `tracked_count` ranks.
    """
    bits = np.zeros((len(to_users[0]) - 1, (tracked_count + 7) // 8), np.uint8)
    for item, item_bits in enumerate(bits):
        for user in to_users[1][to_users[0][item] : to_users[0][item + 1]]:
            for index in range(to_tracked[0][user], to_tracked[0][user + 1]):
                rank = uint32(to_tracked[1][uint64(index)])
                item_bits[rank >> 3] |= 1 << (rank & 7)
    return bits


@compile_kernel
def _fill_from_two_hops(
    frontier: np.ndarray,
    two_hop_bits: np.ndarray,
    popular_items: np.ndarray,
    item_visited: np.ndarray,
    output: np.ndarray,
) -> bool:
    """Fill `output` with the next layer's most popular items; return whether enough are tracked."""
    union = np.zeros(two_hop_bits.shape[1], np.uint8)
    for item in frontier:
        item_bits = two_hop_bits[item]
        for index in range(len(union)):
            union[index] |= item_bits[index]
    count = 0
    for rank, item in enumerate(popular_items[: 8 * len(union)]):
        output[uint64(count)] = item
        count += (union[rank >> 3] >> (rank & 7)) & (1 - item_visited[uint32(item)])
        if count == len(output):
            return True
    return False


@compile_kernel
def _search_layers(
    users: np.ndarray,
    clicks: CsrStructure,
    to_items: CsrStructure,
    to_users: CsrStructure,
    popular_items: np.ndarray,
    two_hop_bits: np.ndarray,
    similarity: CsrStructure,
    similarity_values: np.ndarray,
    width: int,
    affinity_implies_hop_3: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Search breadth-first from each of `users` until its queue is full.

    Returns the items, their affinities, the [users + 1] bounds of each user's items, and the
    (start, stop, free queue slots) of each layer that is not yet sorted.
    """
    n_users, n_items = len(clicks[0]) - 1, len(similarity[0]) - 1
    # Small enough for the allocator to reuse: page faults would cost more than the search.
    capacity = len(users) * min(_EXPECTED_ITEMS_PER_SLOT * width, n_items) + n_items + 1
    items = np.empty(capacity, np.int32)
    affinities = np.empty(len(items), np.float32)
    bounds, layers = np.empty(len(users) + 1, np.int64), np.empty((len(users) * width, 3), np.int64)
    affinity_sums, similar_items = np.zeros(n_items), np.empty(n_items + 1, np.int32)
    item_visited, user_visited = np.zeros(n_items, np.uint8), np.zeros(n_users, np.uint8)
    visited_users = np.empty(n_users + 1, np.int32)
    end = n_layers = 0
    for row, user in enumerate(users):
        if end + n_items >= len(items):
            items, affinities = np.append(items, items), np.append(affinities, affinities)
        clicked_items = clicks[1][clicks[0][user] : clicks[0][user + 1]]
        n_similar = 0
        for clicked_item in clicked_items:
            for index in range(similarity[0][clicked_item], similarity[0][clicked_item + 1]):
                item = uint32(similarity[1][uint64(index)])
                similar_items[uint32(n_similar)] = item
                n_similar += affinity_sums[item] == 0
                affinity_sums[item] += similarity_values[uint64(index)]

        offset = bounds[row] = end
        if affinity_implies_hop_3:
            _assign_elements(affinity_sums, clicked_items, 0)
            for item in similar_items[:n_similar]:
                value, affinity_sums[uint32(item)] = affinity_sums[uint32(item)], 0
                items[uint64(end)], affinities[uint64(end)] = item, value
                end += value != 0
            # Zero-affinity items rank last in hop 3, so a full queue needs no graph search.
            if end - offset >= width:
                layers[n_layers] = offset, end, width
                n_layers += 1
                continue
        _assign_elements(item_visited, clicked_items, 1)
        _assign_elements(item_visited, items[offset:end], 1)
        frontier, start, n_visited, sorted_count = clicked_items, offset, 0, 0
        while len(frontier) and end - offset < width:
            # With `affinity_implies_hop_3`, the remaining items rank by popularity alone.
            free_slots = items[end : offset + width]
            if affinity_implies_hop_3 and _fill_from_two_hops(
                frontier, two_hop_bits, popular_items, item_visited, free_slots
            ):
                sorted_count = len(free_slots)
            else:
                n_before = n_visited
                n_visited = _expand_frontier(
                    frontier, to_users, user_visited, visited_users, n_before
                )
                peers = visited_users[n_before:n_visited]
                layer_end = _expand_frontier(peers, to_items, item_visited, items, end)
                for index in range(end, layer_end):
                    affinities[index] = affinity_sums[items[index]]
                end = layer_end
            if end > start:
                layers[n_layers] = start, end, offset + width - start
                n_layers += 1
            frontier, start, end = items[start:end], end, end + sorted_count

        affinities[end - sorted_count : end] = 0
        _assign_elements(item_visited, items[offset : end - sorted_count], 0)
        _assign_elements(affinity_sums, similar_items[:n_similar], 0)
        _assign_elements(item_visited, clicked_items, 0)
        _assign_elements(user_visited, visited_users[:n_visited], 0)
    bounds[-1] = end
    return items[:end], affinities[:end], bounds, layers[:n_layers]
