"""The base class of losses."""

from typing import Any, ClassVar

import numpy as np

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.encoders.base import Embeddings
from ns4ar_tf.losses.settings import LossSettings
from ns4ar_tf.samplers.step import Choice


class Loss(keras.losses.Loss):
    """Compares each click's score with its negatives'. A subclass overrides `call`.

    Args:
        settings: An instance of the class's `Settings`. By default, their defaults.
        name: The loss's name in Keras.
    """

    Settings: ClassVar[type[LossSettings]] = LossSettings

    def __init__(self, settings: Any = None, name: str | None = None) -> None:
        super().__init__(name=name)
        self.settings: Any = settings or self.Settings()

    def call(self, positive: tf.Tensor, choice: Choice) -> tf.Tensor:
        """Return the loss [B, p] of each positive.

        Args:
            positive: Scores [B, p] of the B clicks, each followed by its weak positives, if any.
            choice: The sampler's negatives, with their scores and weights.
        """
        raise NotImplementedError(f"{type(self).__name__} should define call(positive, choice).")

    def scored(self, embeddings: Embeddings) -> Embeddings:
        """Transform `embeddings` so that inner products are scores, in training and ranking."""
        return embeddings

    def item_bias(self, draw_rates: np.ndarray) -> np.ndarray:
        """Return the bias [items] that ranking adds to each item's score.

        Args:
            draw_rates: [items] each item's relative sampling frequency.
        """
        return np.zeros(len(draw_rates))

    def __call__(
        self, positive: tf.Tensor, choice: Choice, sample_weight: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Return the mean loss of a batch.

        Args:
            positive: The clicks' scores [B, 1].
            choice: The negatives. A click's loss is a weighted mean over it and its weak positives.
            sample_weight: The weight [B] of each click. By default, 1.
        """
        positive_weights = tf.ones_like(positive)
        if choice.weak_scores is not None:
            positive = tf.concat([positive, choice.weak_scores], axis=1)
            positive_weights = tf.concat([positive_weights, choice.weak_weights], axis=1)
            positive_weights /= tf.reduce_sum(positive_weights, axis=1, keepdims=True)
        losses = tf.reduce_sum(self.call(positive, choice) * positive_weights, axis=1)
        return tf.reduce_mean(losses if sample_weight is None else losses * sample_weight)

    @staticmethod
    def negative_scores(choice: Choice) -> tf.Tensor:
        """Return the scores of `choice` as [B, 1, k], to broadcast with `positive[:, :, None]`."""
        return choice.by_click(choice.scores)[:, None]

    @staticmethod
    def mean_over_negatives(terms: tf.Tensor, choice: Choice) -> tf.Tensor:
        """Return the mean [B, p] of `terms` [B, p, k], weighted by `choice.weights`."""
        if choice.weights is None:
            return tf.reduce_mean(terms, axis=2)
        weights = choice.by_click(choice.weights)[:, None]
        return tf.math.divide_no_nan(tf.reduce_sum(terms * weights, 2), tf.reduce_sum(weights, 2))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "settings": self.settings.model_dump(mode="json")}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Loss:
        return cls(cls.Settings(**config["settings"]), config["name"])
