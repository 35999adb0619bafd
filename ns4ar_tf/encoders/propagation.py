"""Graph propagation: a constant sparse matrix times embeddings, with the CSR op."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ns4ar_tf.backend import tf
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import get_row_indices


def uses_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def make_constant_csr(matrix: sparse.csr_array) -> tf.Tensor:
    """Convert `matrix` to a float32 CSR tensor that a `tf.function` can capture."""
    # A CSR tensor that a tf.function captures needs handle data, which only this class attaches.
    from tensorflow.python.ops.linalg.sparse.sparse_csr_matrix_ops import CSRSparseMatrix

    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    indices = np.stack([get_row_indices(matrix), matrix.indices], axis=1, dtype=np.int64)
    values = matrix.data.astype(np.float32)
    return CSRSparseMatrix(tf.SparseTensor(indices, values, matrix.shape))._matrix


def make_csr_with_transpose(
    rows: tf.Tensor, columns: tf.Tensor, values: tf.Tensor, shape: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Build a CSR tensor and its transpose inside a step.

    Args:
        rows: [E] row indices, ascending.
        columns: [E] column indices.
        values: [E] values. Duplicate entries are summed.
        shape: The matrix's shape.
    """
    indices = tf.cast(tf.stack([rows, columns], axis=1), tf.int64)
    entries = tf.SparseTensor(indices, values, tf.cast(shape, tf.int64))
    if uses_gpu():  # the CPU's kernels take entries in any order, and sorting is slow there
        entries = _canonicalize(entries)
    matrix = tf.raw_ops.SparseTensorToCSRSparseMatrix(
        indices=entries.indices, values=entries.values, dense_shape=entries.dense_shape
    )
    return matrix, tf.raw_ops.SparseMatrixTranspose(input=matrix, type=tf.float32)


def _canonicalize(entries: tf.SparseTensor) -> tf.SparseTensor:
    """Sum duplicate entries and sort each row's columns, as the GPU's sparse library requires."""
    width = entries.dense_shape[1]
    flat_indices, groups = tf.unique(entries.indices[:, 0] * width + entries.indices[:, 1])
    sums = tf.math.unsorted_segment_sum(entries.values, groups, tf.size(flat_indices))
    indices = tf.stack([flat_indices // width, flat_indices % width], axis=1)
    return tf.sparse.reorder(tf.SparseTensor(indices, sums, entries.dense_shape))


def multiply_csr(matrix: tf.Tensor, vectors: tf.Tensor) -> tf.Tensor:
    """Return the CSR tensor `matrix` times the dense `vectors`."""
    product = tf.raw_ops.SparseMatrixMatMul(a=matrix, b=vectors)
    product.set_shape([None, vectors.shape[1]])
    return product


@dataclass(frozen=True)
class Operator:
    """x ↦ matrix @ x. The stored transpose makes the backward pass as fast as the forward one."""

    matrix: tf.Tensor
    transpose: tf.Tensor

    def __call__(self, vectors: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def product(x: tf.Tensor) -> tuple[tf.Tensor, object]:
            def backward(upstream: tf.Tensor) -> tf.Tensor:
                return multiply_csr(self.transpose, tf.convert_to_tensor(upstream))

            return multiply_csr(self.matrix, x), backward

        return product(tf.convert_to_tensor(vectors))


@dataclass(frozen=True)
class Edges:
    """Aggregation weights: `to_users` is [users, items], and `to_items` is [items, users]."""

    to_users: sparse.csr_array
    to_items: sparse.csr_array
    symmetric: bool = False  # each is the other's transpose


@dataclass(frozen=True)
class Graph:
    """`to_users(item_vectors)` aggregates each user's neighbours, and `to_items` each item's."""

    to_users: Operator
    to_items: Operator

    @classmethod
    def from_edges(cls, edges: Edges) -> Graph:
        users, items = make_constant_csr(edges.to_users), make_constant_csr(edges.to_items)
        if edges.symmetric:
            return cls(Operator(users, items), Operator(items, users))
        return cls(
            Operator(users, make_constant_csr(edges.to_users.T.tocsr())),
            Operator(items, make_constant_csr(edges.to_items.T.tocsr())),
        )


@dataclass(frozen=True)
class RowSubset:
    """The only users, or the only items, whose final vectors a step reads."""

    ids: tf.Tensor  # ascending
    aggregate: Operator  # their rows of their side's operator

    @classmethod
    def select(cls, operator: Operator, row_count: int, ids: tf.Tensor) -> RowSubset:
        """The rows `ids` [n], in any order and with repeats, of the `row_count` of `operator`."""
        counts = tf.math.unsorted_segment_sum(tf.ones_like(ids), ids, row_count)
        ids = tf.cast(tf.where(counts)[:, 0], tf.int32)
        size = tf.size(ids)
        selection, _ = make_csr_with_transpose(
            tf.range(size), ids, tf.ones([size]), tf.stack([size, row_count])
        )
        rows = tf.raw_ops.SparseMatrixSparseMatMul(a=selection, b=operator.matrix, type=tf.float32)
        transpose = tf.raw_ops.SparseMatrixTranspose(input=rows, type=tf.float32)
        return cls(ids, Operator(rows, transpose))


def normalize_edges(data: Interactions) -> Edges:
    """Return D^-½ A D^-½ for the clicks of `data`. A node without clicks has no entries."""
    matrix = data.clicks.copy()
    degrees = data.activity[get_row_indices(matrix)] * data.popularity[matrix.indices]
    matrix.data = (degrees**-0.5).astype(np.float32)
    return Edges(matrix, matrix.T.tocsr(), symmetric=True)
