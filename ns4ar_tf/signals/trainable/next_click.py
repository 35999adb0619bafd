"""The built-in sequence model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.signals.trainable.sequence import SequenceSignal

# Relative to the item table's learning rate. Every click updates these, so they need a lower one.
_POSITION_LEARNING_RATE_MULTIPLIER, _PROJECTION_LEARNING_RATE_MULTIPLIER = 0.3, 0.05


class NextClickSignal(SequenceSignal):
    """Sums the latest clicks' embeddings, each times a vector for its position, and projects it.

    The encoder is linear, so its scorer is a plain `Vectors`, and training can skip the padding.
    """

    label = "Next-click model"
    learning_rate_multiplier = 1.0  # each parameter has its own

    def make_parameters(self, dim: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        recency = np.tile(1 / np.arange(1, self.max_sequence_length + 1)[:, None], (1, dim))
        return {
            "position_weights": recency / _POSITION_LEARNING_RATE_MULTIPLIER,
            "projection": np.eye(dim) / _PROJECTION_LEARNING_RATE_MULTIPLIER,
        }

    def encode_batch(
        self, parameters: dict[str, Any], items: Any, sequences: Any, dropout: Callable[[Any], Any]
    ) -> Any:
        from ns4ar_tf.backend import tf
        from ns4ar_tf.encoders.products import take_rows

        indices = tf.cast(tf.where(sequences >= 0), tf.int32)
        query_indices, positions = tf.unstack(indices, num=2, axis=1)
        position_weights = _POSITION_LEARNING_RATE_MULTIPLIER * parameters["position_weights"]
        clicks = take_rows(items, tf.gather_nd(sequences, indices))
        pooled = tf.math.segment_sum(clicks * take_rows(position_weights, positions), query_indices)
        # The query is normalized afterwards, so the projection's multiplier has no effect here.
        return tf.matmul(dropout(pooled), parameters["projection"])

    def make_scorer(
        self, parameters: dict[str, np.ndarray], items: np.ndarray, item_norms: np.ndarray
    ) -> Vectors:
        return Vectors(
            items,
            pooling_weights=item_norms,
            places=_POSITION_LEARNING_RATE_MULTIPLIER * parameters["position_weights"],
            mapping=_PROJECTION_LEARNING_RATE_MULTIPLIER * parameters["projection"],
            length=1 / self.model_config.loss.temperature,
        )
