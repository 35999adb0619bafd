"""The linear layers of PinSage and NGCF."""

import numpy as np

from ns4ar_tf.backend import keras, tf

_LEARNING_RATE_MULTIPLIER = 0.05  # with Adam, relative to the embedding tables


class DenseMap(keras.layers.Layer):
    """A linear layer x ↦ x·W without a bias. `.keras` files store this class's name.

    With random initialisation, or at the tables' learning rate, hard negatives collapse all outputs
    to one point.

    Args:
        dim: The input and output dimension.
        gain: W starts as `gain` × the identity, centred to cancel a ReLU's offset.
    """

    def __init__(self, dim: int, gain: float) -> None:
        super().__init__()
        self.scaled = self.add_weight(shape=(dim, dim), initializer="zeros", name="scaled")
        self.scaled.assign(
            (np.eye(dim, dtype=np.float32) - 1 / dim) * (gain / _LEARNING_RATE_MULTIPLIER)
        )
        self.built = True

    @property
    def matrix(self) -> tf.Tensor:
        return _LEARNING_RATE_MULTIPLIER * self.scaled

    def call(self, vectors: tf.Tensor) -> tf.Tensor:
        return tf.matmul(vectors, self.matrix)
