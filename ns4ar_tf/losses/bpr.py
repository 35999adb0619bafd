"""Bayesian personalised ranking (Rendle et al., 2009)."""

from ns4ar_tf.backend import tf
from ns4ar_tf.losses.base import Loss
from ns4ar_tf.losses.settings import BPRSettings
from ns4ar_tf.samplers.step import Choice


class BPR(Loss):
    """The mean of ln(1 + exp(negative − positive))."""

    Settings = BPRSettings

    def call(self, positive: tf.Tensor, choice: Choice) -> tf.Tensor:
        differences = self.negative_scores(choice) - positive[:, :, None]
        return self.mean_over_negatives(tf.nn.softplus(differences), choice)
