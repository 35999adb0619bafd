"""The sampled softmax over cosines."""

import numpy as np

from ns4ar_tf.backend import tf
from ns4ar_tf.encoders.base import Embeddings
from ns4ar_tf.losses.base import Loss
from ns4ar_tf.losses.settings import SoftmaxSettings
from ns4ar_tf.samplers.step import Choice


class Softmax(Loss):
    """−ln(exp(p) / (exp(p) + Σ weight·exp(n))). The scores are cosines over the temperature."""

    Settings = SoftmaxSettings

    def call(self, positive: tf.Tensor, choice: Choice) -> tf.Tensor:
        negatives = choice.by_click(_compute_log_sum_exp(choice.scores, choice.weights))
        return tf.nn.softplus(negatives - positive)

    def scored(self, embeddings: Embeddings) -> Embeddings:
        return embeddings.cosines(1 / self.settings.temperature)

    def item_bias(self, draw_rates: np.ndarray) -> np.ndarray:
        # The logQ correction: a sampled softmax learns ln p(item | user) − ln(sampling rate).
        return np.log(draw_rates)


def _compute_log_sum_exp(scores: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
    """Return [B, 1] ln Σ weight·exp(score), with a fused gradient for large pools."""

    @tf.custom_gradient
    def compute_fused(scores: tf.Tensor) -> tuple[tf.Tensor, object]:
        # No max subtraction is needed: the minimum temperature bounds the terms by e^±34.
        terms = tf.exp(scores) if weights is None else tf.exp(scores) * weights
        total = tf.reduce_sum(terms, axis=1, keepdims=True) + 1e-20
        return tf.math.log(total), lambda upstream: terms * (tf.convert_to_tensor(upstream) / total)

    return compute_fused(scores)
