"""Row-wise operations on embedding tables, with custom gradients.

TensorFlow's gradient of a gather is a segment sum, several times slower on a CPU than the CSR op.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ns4ar_tf.backend import tf
from ns4ar_tf.encoders.propagation import make_csr_with_transpose, multiply_csr


def compute_gathered_products(queries: tf.Tensor, table: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Return the inner products [B, M] of each query with its rows of `table`.

    Args:
        queries: [B, d] query vectors.
        table: [N, d] an embedding table.
        rows: [B, M] row indices into `table`.
    """
    return tf.squeeze(tf.matmul(queries[:, None], tf.gather(table, rows), transpose_b=True), 1)


def _scatter_to_csr(
    rows: tf.Tensor, values: tf.Tensor, table: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the [B, len(table)] matrix with `values` in the columns `rows`, and its transpose."""
    batch_indices = tf.range(tf.size(rows)) // tf.shape(rows)[1]
    shape = tf.stack([tf.shape(rows)[0], tf.shape(table)[0]])
    return make_csr_with_transpose(
        batch_indices, tf.reshape(rows, [-1]), tf.reshape(values, [-1]), shape
    )


def compute_trainable_products(
    queries: tf.Tensor, table: tf.Tensor, rows: tf.Tensor, precomputed: tf.Tensor | None = None
) -> tf.Tensor:
    """Like `compute_gathered_products`, but the backward pass allocates no [B, M, d] tensor.

    Args:
        queries: [B, d] query vectors.
        table: [N, d] an embedding table.
        rows: [B, M] row indices into `table`.
        precomputed: The result, if it is known. Then only its gradient is attached.
    """

    @tf.custom_gradient
    def compute_products(queries: tf.Tensor, table: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            matrix, transpose = _scatter_to_csr(rows, tf.convert_to_tensor(upstream), table)
            return multiply_csr(matrix, table), multiply_csr(transpose, queries)

        if precomputed is not None:
            return precomputed, backward
        return compute_gathered_products(queries, table, rows), backward

    return compute_products(queries, table)


def take_rows(table: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Return `tf.gather(table, rows)` for `rows` [B], with a dense gradient."""

    @tf.custom_gradient
    def gather(table: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def backward(upstream: tf.Tensor) -> tf.Tensor:
            _, transpose = _scatter_to_csr(rows[:, None], tf.ones(tf.shape(rows)), table)
            return multiply_csr(transpose, tf.convert_to_tensor(upstream))

        return tf.gather(table, rows), backward

    return gather(table)


@tf.custom_gradient
def densify_gradient(table: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Return `table`, summing its gradients into one dense tensor before others are added."""
    return tf.identity(table), tf.convert_to_tensor


def add_l2_gradient(table: tf.Tensor, rows: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    """Return zero, with the gradient of the L2 penalty ½·`strength`·Σ‖row‖².

    Args:
        table: [N, d] an embedding table.
        rows: [B] the penalised rows. A repeated row is penalised each time.
        strength: The L2 coefficient.
    """

    @tf.custom_gradient
    def compute_zero(table: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def backward(upstream: tf.Tensor) -> tf.Tensor:
            counts = tf.math.unsorted_segment_sum(tf.ones(tf.shape(rows)), rows, tf.shape(table)[0])
            return table * (counts * (strength * upstream))[:, None]

        return tf.zeros([]), backward

    return compute_zero(table)


def compute_inverse_norms(vectors: tf.Tensor) -> tf.Tensor:
    """Return 1 / the L2 norm of `vectors` along the last axis, keeping that axis."""
    return tf.math.rsqrt(tf.reduce_sum(tf.square(vectors), axis=-1, keepdims=True) + 1e-12)


@tf.custom_gradient
def normalize_rows(vectors: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """L2-normalise `vectors` along the last axis. A zero vector stays zero."""
    inverse_norms = compute_inverse_norms(vectors)
    normalized = vectors * inverse_norms

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        upstream = tf.convert_to_tensor(upstream)
        projection = tf.reduce_sum(upstream * normalized, axis=-1, keepdims=True)
        return (upstream - normalized * projection) * inverse_norms

    return normalized, backward


@contextmanager
def restore_gradient_registry() -> Iterator[None]:
    """Unregister the custom gradients of a trace that contains all of its gradient tapes.

    `tf.custom_gradient` registers each traced call permanently, which would leak the graph and the
    weights of every model in a comparison.
    """
    from tensorflow.python.framework.ops import gradient_registry

    registry = gradient_registry._registry
    existing_names = set(registry)
    yield
    for name in set(registry) - existing_names:
        if name.startswith("CustomGradient-"):
            del registry[name]
