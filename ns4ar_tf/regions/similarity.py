"""Item-to-item weights: the paper's, the normalised Adamic-Adar index, and AdaSim."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import get_row_indices
from ns4ar_tf.regions.settings import SimilaritySettings
from ns4ar_tf.utils.kernels import compile_kernel
from ns4ar_tf.utils.parallel import map_slices
from ns4ar_tf.utils.sparse_products import CsrArrays, multiply_sparse

# Bounds the unpruned entries that a thread holds in memory.
_MULTIPLICATIONS_PER_BLOCK = 1_000_000
# Bounds an items × items matrix to 320 MB, up to 800,000 items.
_MAX_ENTRIES, _MIN_NEIGHBOUR_LIMIT = 40_000_000, 50


class _BlockProduct:
    """The lazy product `left @ right`, computed in blocks of rows."""

    def __init__(self, left: sparse.csr_array, right: sparse.csr_array) -> None:
        self.left, self.right = left, right

    def compute_rows(self, block: slice) -> sparse.csr_array:
        return multiply_sparse(self.left[block], self.right)

    def split_rows(self) -> list[slice]:
        multiplications = np.append(0, np.cumsum(np.diff(self.right.indptr)[self.left.indices]))
        _, starts = np.unique(
            multiplications[self.left.indptr[:-1]] // _MULTIPLICATIONS_PER_BLOCK, return_index=True
        )
        return list(map(slice, starts, [*starts[1:], self.left.shape[0]], strict=False))


def limit_neighbours(neighbours: int, item_count: int) -> int:
    """Return `neighbours`, or fewer if a matrix with `item_count` such rows would be too large."""
    return min(neighbours, max(_MAX_ENTRIES // item_count, _MIN_NEIGHBOUR_LIMIT))


def compute_item_similarity(data: Interactions, settings: SimilaritySettings) -> sparse.csr_array:
    """Return the float32 items × items similarity, with an empty diagonal.

    Args:
        data: The training interactions.
        settings: Names the `similarity`, and the `neighbours` kept per row.
    """
    top_k = limit_neighbours(settings.neighbours, data.n_items)
    if settings.similarity == "adasim":
        return _compute_adasim(data, settings, top_k)
    ratio = _compute_adamic_adar(data.clicks, settings.hub_cap)
    if settings.similarity == "normalized":
        return _normalize_and_prune(ratio, data, settings.similarity_power, top_k)

    rate = (
        _compute_adamic_adar(data.clicks + data.shown, settings.hub_cap)
        if data.shown.nnz
        else ratio
    )

    def compute_paper_weights(block: slice) -> sparse.csr_array:
        ratios = ratio.compute_rows(block)
        rates = ratios if rate is ratio else rate.compute_rows(block)
        return rates.multiply(ratios.log1p()) + ratios.multiply(rates.log1p())

    return _compute_pruned(compute_paper_weights, rate.split_rows(), top_k)


def compute_graph_similarity(data: Interactions, neighbours: int) -> sparse.csr_array:
    """Return the affinity signal's matrix: R̃ᵀR̃ with R̃ = D_users^-½ R D_items^-½, pruned.

    It is the `normalized` similarity with 1/degree in place of 1/ln(degree), which gives the most
    active users less weight.

    Args:
        data: The interactions whose clicks are R.
        neighbours: The number of entries kept per row.
    """
    hub_cap = SimilaritySettings().hub_cap
    product = _count_cooccurrences(data.clicks, 1 / np.maximum(data.activity, 1), hub_cap)
    return _normalize_and_prune(product, data, 0.5, neighbours)


def _normalize_and_prune(
    product: _BlockProduct, data: Interactions, power: float, top_k: int
) -> sparse.csr_array:
    """Divide entry (i, j) by √(clicks of i) × (clicks of j)^`power`; keep `top_k` per row."""
    popularity = np.maximum(data.popularity, 1.0)
    product.left.data *= (popularity**-0.5)[get_row_indices(product.left)]
    product.right.data *= (popularity**-power)[product.right.indices]
    return _compute_pruned(product.compute_rows, product.split_rows(), top_k)


def _compute_adamic_adar(edges: sparse.csr_array, hub_cap: int, offset: float = 0) -> _BlockProduct:
    """For each pair of columns: Σ 1/ln(degree + `offset`) over the rows that contain both."""
    # A row with one entry forms no pair; the floor only avoids dividing by ln 1.
    return _count_cooccurrences(
        edges, 1 / np.log(np.maximum(np.diff(edges.indptr) + offset, 2)), hub_cap
    )


def _count_cooccurrences(
    edges: sparse.csr_array, weights: np.ndarray, hub_cap: int
) -> _BlockProduct:
    """For each pair of columns: the sum of `weights` over the rows that contain both."""
    capped = cap_rows(edges, hub_cap).astype(np.float64)
    left = capped.T.tocsr()
    left.data *= weights[left.indices]
    return _BlockProduct(left, capped)


def cap_rows(matrix: sparse.csr_array, max_entries: int) -> sparse.csr_array:
    """Subsample each row of `matrix` to at most `max_entries` evenly spaced entries."""
    row_lengths = np.diff(matrix.indptr)
    if row_lengths.max(initial=0) <= max_entries:
        return matrix
    capped = matrix.copy()
    for row in np.flatnonzero(row_lengths > max_entries):
        values = capped.data[matrix.indptr[row] : matrix.indptr[row + 1]]
        values *= np.isin(
            np.arange(len(values)), np.arange(max_entries) * len(values) // max_entries
        )
    capped.eliminate_zeros()
    return capped


def _compute_adasim(
    data: Interactions, settings: SimilaritySettings, top_k: int
) -> sparse.csr_array:
    """S ← C·(α·Ada/max Ada + (1−α)·Q S Qᵀ). Side 0 is item pairs and side 1 user pairs."""
    direct_share = settings.adasim_direct_share
    products = [
        _compute_adamic_adar(edges, settings.hub_cap, np.e)
        for edges in (data.clicks, data.clickers)
    ]
    direct = [_compute_pruned(side.compute_rows, side.split_rows(), top_k) for side in products]
    max_direct = max(side.data.max(initial=0) for side in direct) or 1
    direct = [side * (settings.adasim_decay * direct_share / max_direct) for side in direct]

    def iterate(side: int, other_similarity: sparse.csr_array) -> sparse.csr_array:
        transitions = products[side].left.copy()
        transitions.data /= transitions.sum(axis=1)[get_row_indices(transitions)]
        left = _BlockProduct(transitions, other_similarity)
        left_pruned = _compute_pruned(
            left.compute_rows, left.split_rows(), top_k, drop_diagonal=False
        )
        right = transitions.T.tocsr() * (settings.adasim_decay * (1 - direct_share))
        full_product = _BlockProduct(left_pruned, right)
        return _compute_pruned(
            lambda block: full_product.compute_rows(block) + direct[side][block],
            full_product.split_rows(),
            top_k,
        )

    # Each iteration reads only the other side's previous result, so the sides alternate.
    sides = [remaining % 2 for remaining in reversed(range(settings.adasim_iterations))]
    similarity = direct[sides[0]]
    for side in sides[1:]:
        similarity = iterate(side, similarity)
    return similarity


def _compute_pruned(
    compute_rows: Callable[[slice], sparse.csr_array],
    blocks: list[slice],
    top_k: int,
    drop_diagonal: bool = True,
) -> sparse.csr_array:
    """Stack `compute_rows(block)` over `blocks`, keeping the `top_k` largest values per row."""

    def prune_block(block: slice) -> sparse.csr_array:
        unpruned = compute_rows(block)
        diagonal = np.arange(block.start, block.stop) if drop_diagonal else None
        return prune_rows(unpruned, top_k, diagonal)

    # Resized in place: stacking the blocks at the end would double the peak memory.
    values, indices, row_lengths = np.empty(0, np.float32), np.empty(0, np.int32), [[0]]
    for pruned in map_slices(prune_block, blocks, "Similarity"):
        for buffer, appended in ((values, pruned.data), (indices, pruned.indices)):
            buffer.resize(len(buffer) + len(appended), refcheck=False)
            buffer[len(buffer) - len(appended) :] = appended
        row_lengths.append(np.diff(pruned.indptr))
    index_dtype = np.int32 if len(values) < 2**31 else np.int64
    indptr = np.cumsum(np.concatenate(row_lengths), dtype=index_dtype)
    return sparse.csr_array((values, indices, indptr), shape=(len(indptr) - 1, pruned.shape[1]))


def prune_rows(
    matrix: sparse.csr_array, top_k: int, excluded_columns: np.ndarray | None = None
) -> sparse.csr_array:
    """Return each row's `top_k` largest values as float32, with unsorted column indices.

    Args:
        matrix: A matrix of non-negative values.
        top_k: The maximum number of entries per row. Ties go to the lower column.
        excluded_columns: One column per row to drop, or None.
    """
    # Rounding first makes sums that differ only by their order of addition compare equal.
    values = matrix.data.astype(np.float32)
    if excluded_columns is not None:
        values[matrix.indices == np.repeat(excluded_columns, np.diff(matrix.indptr))] = 0
    keys = make_sort_keys(values.view(np.int32), matrix.indices)
    max_keys = np.full(matrix.shape[0], np.iinfo(np.int64).max)
    for row in np.flatnonzero(np.diff(matrix.indptr) > top_k):
        row_keys = keys[matrix.indptr[row] : matrix.indptr[row + 1]]
        max_keys[row] = np.partition(row_keys, top_k - 1)[top_k - 1]
    indptr, columns, values = _filter_by_key(
        max_keys, keys, (matrix.indptr, matrix.indices, values), top_k
    )
    return sparse.csr_array((values, columns, indptr), matrix.shape)


@compile_kernel
def _filter_by_key(
    max_keys: np.ndarray, keys: np.ndarray, matrix: CsrArrays, top_k: int
) -> CsrArrays:
    """Return the nonzero entries whose key is at most their row's value in `max_keys`."""
    capacity = np.minimum(np.diff(matrix[0]), top_k).sum() + 1
    indptr, end = np.zeros_like(matrix[0]), 0
    columns, values = np.empty(capacity, matrix[1].dtype), np.empty(capacity, np.float32)
    for row in range(len(max_keys)):
        for index in range(matrix[0][row], matrix[0][row + 1]):
            columns[end], values[end] = matrix[1][index], matrix[2][index]
            end += (keys[index] <= max_keys[row]) & (values[end] != 0)
        indptr[row + 1] = end
    return indptr, columns[:end], values[:end]


@compile_kernel
def make_sort_keys(value_bits: np.ndarray, tie_breakers: np.ndarray) -> np.ndarray:
    """Return int64 keys whose ascending order is the descending order of the values.

    Args:
        value_bits: Non-negative float32 values viewed as int32, which preserves their order.
        tie_breakers: Non-negative integers that order equal values, ascending.
    """
    keys = np.empty(len(value_bits), np.int64)
    for index in range(len(keys)):
        keys[index] = (-np.int64(value_bits[index]) << 32) + tie_breakers[index]
    return keys


def compute_co_click_similarity(
    data: Interactions, power: float, neighbours: int
) -> sparse.csr_array:
    """Return the items × items counts of common users, normalised by popularity and pruned.

    Args:
        data: The training interactions.
        power: Entry (i, j) is divided by the clicks of j to this power.
        neighbours: The number of entries kept per row.
    """
    product = _count_cooccurrences(data.clicks, np.ones(data.n_users), SimilaritySettings().hub_cap)
    product.right.data *= (np.maximum(data.popularity, 1.0) ** -power)[product.right.indices]
    top_k = limit_neighbours(neighbours, data.n_items)
    return _compute_pruned(product.compute_rows, product.split_rows(), top_k)
