"""Sparse matrix multiplication, for similarities and item-to-item scores."""

import numpy as np
from numba import uint32, uint64
from scipy import sparse

from ns4ar_tf.utils.kernels import compile_kernel

type CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # indptr, indices, data


def get_csr_arrays(matrix: sparse.csr_array) -> CsrArrays:
    """Return the `indptr`, `indices` and `data` of `matrix`, to pass to a Numba kernel."""
    return matrix.indptr, matrix.indices, matrix.data


def multiply_sparse(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    """Return `left @ right` with unsorted column indices, in one pass where SciPy makes two."""
    assert left.shape[1] == right.shape[0]  # the kernel has no bounds checks
    if left.shape[0] == 1:  # initialising Numba takes longer than multiplying one row
        return left @ right
    accumulator = np.zeros(right.shape[1], np.result_type(left.dtype, right.dtype))
    indptr, indices, values = _multiply_csr(
        get_csr_arrays(left), get_csr_arrays(right), accumulator
    )
    indptr = indptr.astype(np.int32 if len(values) < 2**31 else np.int64)
    return sparse.csr_array((values, indices, indptr), shape=(left.shape[0], right.shape[1]))


@compile_kernel
def _multiply_csr(left: CsrArrays, right: CsrArrays, accumulator: np.ndarray) -> CsrArrays:
    n_rows, capacity = len(left[0]) - 1, 1
    for row in range(n_rows):
        term_count = 0
        for inner in left[1][left[0][row] : left[0][row + 1]]:
            term_count += right[0][inner + 1] - right[0][inner]
        capacity += min(term_count, len(accumulator))
    indptr, visited = np.zeros(n_rows + 1, np.int64), np.zeros(len(accumulator), np.uint8)
    indices, values = np.empty(capacity, np.int32), np.empty(capacity, accumulator.dtype)
    for row in range(n_rows):
        write_index = end = indptr[row]
        for left_index in range(left[0][row], left[0][row + 1]):
            inner, weight = left[1][left_index], left[2][left_index]
            for index in range(right[0][inner], right[0][inner + 1]):
                # Branchless: always write, and advance `end` only for a new column.
                column = indices[uint64(end)] = uint32(right[1][uint64(index)])
                end += 1 - visited[column]
                visited[column] = 1
                accumulator[column] += weight * right[2][uint64(index)]
        for index in range(write_index, end):
            column = uint32(indices[uint64(index)])
            total, accumulator[column], visited[column] = accumulator[column], 0, 0
            indices[uint64(write_index)], values[uint64(write_index)] = column, total
            write_index += total != 0
        indptr[row + 1] = write_index
    return indptr, indices[: indptr[-1]], values[: indptr[-1]]
