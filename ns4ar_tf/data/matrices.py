"""Sets of (row, column) pairs as CSR matrices."""

import hashlib

import numpy as np
from scipy import sparse


def make_binary_matrix(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """The pairs of `rows` and `columns` in canonical form: float32 ones, sorted int32 indices."""
    pairs = (np.asarray(rows, np.int32), np.asarray(columns, np.int32))
    matrix = sparse.csr_array((np.ones(len(rows), np.float32), pairs), shape=shape)
    matrix.data[:] = 1
    return matrix


def sum_by_pair(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """The float32 sum of `values` for each pair of `rows`, which must ascend, and `columns`."""
    row_starts = rows.searchsorted(np.arange(shape[0] + 1, dtype=rows.dtype)).astype(np.int32)
    arrays = (values.astype(np.float32), columns.astype(np.int32), row_starts)
    matrix = sparse.csr_array(arrays, shape=shape)
    matrix.sum_duplicates()
    return matrix


def get_row_indices(matrix: sparse.csr_array) -> np.ndarray:
    """The row of each stored entry of `matrix`."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def resize_matrix(matrix: sparse.csr_array, shape: tuple[int, int]) -> sparse.csr_array:
    """`matrix`, truncated or padded to `shape`."""
    if matrix.shape != shape:
        matrix = matrix.copy()
        matrix.resize(shape)
    return matrix


def select_matrix_rows(matrix: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    """The `rows` of `matrix`, with an empty row for each index that it does not have."""
    if len(rows) == 1 and 0 <= rows[0] < matrix.shape[0]:  # a third of the time of indexing
        start, end = matrix.indptr[rows[0] : rows[0] + 2]
        entries = matrix.data[start:end].copy(), matrix.indices[start:end].copy()
        row_starts = np.array([0, end - start], matrix.indptr.dtype)
        return sparse.csr_array((*entries, row_starts), shape=(1, matrix.shape[1]))
    exists = (rows >= 0) & (rows < matrix.shape[0])
    selected = matrix[rows[exists]]
    row_starts = selected.indptr[np.append(0, np.cumsum(exists))]
    arrays = (selected.data, selected.indices, row_starts)
    return sparse.csr_array(arrays, shape=(len(rows), matrix.shape[1]))


def subtract_pairs(pairs: sparse.csr_array, others: sparse.csr_array) -> sparse.csr_array:
    """The set difference of the binary matrices `pairs` and `others`."""
    return (pairs > others).astype(np.float32)


def hash_matrices(*matrices: sparse.csr_array) -> str:
    """A short hash of the shapes and pairs of `matrices`."""
    hasher = hashlib.sha256()
    for matrix in matrices:
        for array in (matrix.shape, matrix.indptr, matrix.indices):
            hasher.update(np.ascontiguousarray(array, "<i4").data)
    return hasher.hexdigest()[:16]
