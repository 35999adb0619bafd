"""Batched lookups and random draws in the rows of a CSR matrix."""

import numpy as np
from scipy import sparse

from ns4ar_tf.utils.kernels import compile_kernel

type CsrStructure = tuple[np.ndarray, np.ndarray]  # indptr, indices


def get_csr_structure(matrix: sparse.csr_array) -> CsrStructure:
    """Return the `indptr` and `indices` of `matrix`, to pass to a Numba kernel."""
    return matrix.indptr, matrix.indices


def contains_pairs(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return a [B, M] mask of the (row, column) pairs that are stored in `matrix`.

    Args:
        matrix: A CSR matrix with sorted indices.
        rows: [B] row indices.
        columns: [B, M] column indices.
    """
    if not matrix.nnz:
        return np.zeros(columns.shape, bool)
    rows, columns = np.asarray(rows, np.int32), np.ascontiguousarray(columns, np.int32)
    counts = _search_rows(matrix.indptr, matrix.indices, rows, columns, 0)
    nearest_columns = matrix.indices.take(counts + (matrix.indptr[rows] - 1)[:, None], mode="clip")
    return (counts > 0) & (nearest_columns == columns)


def draw_absent(
    matrix: sparse.csr_array, rows: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw [B, count] columns uniformly from those that are not stored in each row.

    Args:
        matrix: A CSR matrix with sorted indices.
        rows: [B] indices of rows that are not full.
        count: The number of draws per row, with replacement.
        rng: The random number generator.
    """
    rows = np.asarray(rows, np.int32)
    absent_counts = matrix.shape[1] - (matrix.indptr[rows + 1] - matrix.indptr[rows])
    ordinals = (rng.random((len(rows), count)) * absent_counts[:, None]).astype(np.int32)
    # row[p] − p columns are absent below row[p], so a binary search replaces rejection sampling.
    return ordinals + _search_rows(matrix.indptr, matrix.indices, rows, ordinals, 1)


def draw_present(
    matrix: sparse.csr_array, rows: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw [B, count] columns uniformly from those stored in each row; -1 for an empty row.

    Args:
        matrix: A CSR matrix.
        rows: [B] row indices.
        count: The number of draws per row, with replacement.
        rng: The random number generator.
    """
    return _draw_present(matrix.indptr, matrix.indices, np.asarray(rows, np.int32), count, rng)


@compile_kernel
def _draw_present(
    indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    drawn = np.full((len(rows), count), -1, np.int32)
    for example, row in enumerate(rows):
        start, size = indptr[row], indptr[row + 1] - indptr[row]
        for slot in range(count if size else 0):
            drawn[example, slot] = indices[np.uint64(start + int(rng.random() * size))]
    return drawn


@compile_kernel
def _search_rows(
    indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, values: np.ndarray, slope: int
) -> np.ndarray:
    """For each of `values` [B, M], count the indices p with row[p] − `slope`·p <= value."""
    counts = np.zeros(values.shape, np.int32)
    for example in range(len(rows)):
        start = indptr[rows[example]]
        size = indptr[rows[example] + 1] - start
        # A row's binary searches run in lockstep, without branches or data dependencies.
        while size > 0:
            half = (size + 1) >> 1
            for slot in range(values.shape[1]):
                index = counts[example, slot] + half - 1
                entry = indices[np.uint64(start + index)] - slope * index
                counts[example, slot] += half * (entry <= values[example, slot])
            size -= half
    return counts
