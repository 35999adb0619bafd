"""Runs a propagation on a few columns of the embedding tables at a time.

A sparse product reads rows at random, so on a CPU its speed depends on whether the table stays in
the cache from one layer to the next.
"""

from collections.abc import Callable, Sequence

from ns4ar_tf.backend import tf
from ns4ar_tf.encoders.propagation import uses_gpu

BLOCK_WIDTH = 32  # the columns that oneDNN's AVX2 product accumulates at once
# Smaller tables fit a level-3 cache whole, and with more rows one block does not fit.
MIN_TABLE_VALUES, MAX_ROWS = 2**21, 2**17

type Tensors = Sequence[tf.Tensor]


def map_column_blocks(function: Callable[..., Tensors], *tables: tf.Tensor) -> list[tf.Tensor]:
    """Return `function(*tables)`, for a `function` that treats each column independently."""
    row_counts, width = [table.shape[0] for table in tables], tables[0].shape[1]
    if None in row_counts or uses_gpu() or width % BLOCK_WIDTH:
        return list(function(*tables))
    if sum(row_counts) * width < MIN_TABLE_VALUES or sum(row_counts) > MAX_ROWS:
        return list(function(*tables))
    blocks = zip(*(tf.split(table, width // BLOCK_WIDTH, axis=1) for table in tables), strict=True)
    results: list[Tensors] = []
    for inputs in blocks:
        if results:  # otherwise TensorFlow interleaves the blocks
            joined = _synchronize(*inputs, *results[-1])
            inputs, results[-1] = joined[: len(tables)], joined[len(tables) :]
        results.append(function(*inputs))
    return [tf.concat(columns, axis=1) for columns in zip(*results, strict=True)]


@tf.custom_gradient
def _synchronize(*tensors: tf.Tensor) -> tuple[Tensors, Callable]:
    """Return `tensors` once all of them are computed, and likewise their gradients."""

    def backward(*upstream: tf.Tensor) -> Tensors:
        return tf.identity_n([tf.convert_to_tensor(gradient) for gradient in upstream])

    return tf.identity_n(tensors), backward
