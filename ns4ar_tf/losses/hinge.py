"""The hinge losses of the NS4AR paper and of RecNS, with γ the margin."""

from ns4ar_tf.backend import tf
from ns4ar_tf.losses.base import Loss
from ns4ar_tf.losses.settings import HingeSettings
from ns4ar_tf.samplers.step import Choice


class Hinge(Loss):
    """As the paper prints it: (1/k)·[σ(Σ negative) − σ(k·positive) + γ]₊."""

    Settings = HingeSettings

    def call(self, positive: tf.Tensor, choice: Choice) -> tf.Tensor:
        k = tf.cast(tf.shape(choice.scores)[1], tf.float32)
        negative_sum = k * self.mean_over_negatives(self.negative_scores(choice), choice)
        difference = tf.sigmoid(negative_sum) - tf.sigmoid(k * positive)
        return tf.nn.relu(difference + self.settings.margin) / k


class PairwiseHinge(Loss):
    """As in RecNS: the mean of [σ(negative) − σ(positive) + γ]₊."""

    Settings = HingeSettings

    def call(self, positive: tf.Tensor, choice: Choice) -> tf.Tensor:
        threshold = tf.sigmoid(positive[:, :, None]) - self.settings.margin
        violations = tf.nn.relu(tf.sigmoid(self.negative_scores(choice)) - threshold)
        return self.mean_over_negatives(violations, choice)
