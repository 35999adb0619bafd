"""Converts batches that are drawn in NumPy to a `tf.data` pipeline."""

from collections.abc import Collection

import numpy as np

from ns4ar_tf.backend import tf


class Batches:
    """A subclass sets these attributes and overrides `draw_batches`."""

    steps_per_epoch: int
    clicks_per_epoch: int
    _shape: tuple[int, int]  # this worker's batches per epoch, and the batch size
    _blocks: list[slice]  # each is a range of batches that one call draws
    _ragged_keys: Collection[str] = ()  # the arrays whose lengths vary from batch to batch

    def draw_batches(self, epoch: int, block: slice) -> dict[str, np.ndarray]:
        """The batches in the range `block` of `epoch`, stacked along a first axis."""
        raise NotImplementedError

    def dataset(self, epochs: int = 1, first_epoch: int = 0) -> tf.data.Dataset:
        """The batches of the epochs from `first_epoch` up to `epochs`."""
        example = self.draw_batches(first_epoch, slice(0, 1))
        shapes = [
            (None, None, *array.shape[2:])
            if name in self._ragged_keys
            else (None, *array.shape[1:])
            for name, array in example.items()
        ]

        def draw_arrays(index: np.ndarray) -> list[np.ndarray]:
            epoch, block = divmod(int(index), len(self._blocks))
            arrays = self.draw_batches(epoch, self._blocks[block])
            return [arrays[name] for name in example]

        @tf.autograph.experimental.do_not_convert
        def draw_tensors(index: tf.Tensor) -> dict[str, tf.Tensor]:
            tensors = tf.numpy_function(draw_arrays, [index], [a.dtype for a in example.values()])
            return dict(
                zip(example, map(tf.ensure_shape, tensors, shapes, strict=False), strict=True)
            )

        indices = tf.data.Dataset.range(first_epoch * len(self._blocks), epochs * len(self._blocks))
        set_cardinality = tf.data.experimental.assert_cardinality(
            (epochs - first_epoch) * self._shape[0]
        )
        options = tf.data.Options()
        # There is nothing to tune, and closing an iterator can block for the tuner's sleep, which
        # doubles as training goes on.
        options.autotune.enabled = False
        blocks = indices.map(draw_tensors).prefetch(1)
        # Not `Dataset.unbatch`, which crashes on an empty tensor before TensorFlow 2.22.
        unbatch = tf.autograph.experimental.do_not_convert(tf.data.Dataset.from_tensor_slices)
        return blocks.flat_map(unbatch).apply(set_cardinality).with_options(options)
