"""DENS (Lai et al., 2023): gates split an item into a relevant and an irrelevant part."""

import numpy as np

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.samplers.base import Sampler
from ns4ar_tf.samplers.settings import DENSSettings
from ns4ar_tf.samplers.step import Choice, Step, select_hardest


class DENS(Sampler):
    Settings = DENSSettings

    def setup(self) -> None:
        dim, rng = self.context.dim, np.random.default_rng([self.context.seed, 1])
        initializer = keras.initializers.RandomUniform(
            -(dim**-0.5), dim**-0.5, int(rng.integers(2**30))
        )
        # The kernels of the positive, the user, the negative, and the positive's relevant part.
        self.gate_kernels = self.add_weight((4, dim, dim), initializer, name="maps")
        self.gate_biases = self.add_weight((2, dim), "zeros", name="biases")

    def select(self, step: Step) -> Choice:
        candidates = step.batch["candidates"]
        warmup_factor = tf.minimum(
            1.0, tf.cast(step.epoch, tf.float32) / self.settings.warmup_epochs
        )
        layer_items, layer_vectors = [], []
        for layer in step.embeddings.layers():
            _, gate_context = self._gate_positive(step, step.item_vectors(step.items, layer))
            vectors = step.item_vectors(candidates, layer)
            # Projecting the table costs less than projecting every click's candidates.
            projected = step.item_vectors(candidates, tf.matmul(layer, self.gate_kernels[2]))
            coefficients = 1 - warmup_factor - tf.sigmoid(projected + gate_context[:, None])
            scores = tf.einsum("bd,bmd->bm", step.user_vectors, vectors * coefficients)
            layer_items.append(select_hardest(candidates, scores))
            layer_vectors.append(step.item_vectors(layer_items[-1][:, 0], layer))
        negative = tf.add_n(layer_vectors)
        gate_loss = self.settings.gate_weight * self._compute_gate_loss(step, negative)
        return Choice(layer_items[0], step.score_vectors(negative), own_loss=gate_loss)

    def _gate_positive(self, step: Step, positive: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the relevant part of `positive` [B, d], and its term in a negative's gate."""
        user = step.user_vectors / step.embeddings.scale
        gate = (
            tf.matmul(positive, self.gate_kernels[0])
            + tf.matmul(user, self.gate_kernels[1])
            + self.gate_biases[0]
        )
        relevant = positive * tf.sigmoid(gate)
        return relevant, tf.matmul(relevant, self.gate_kernels[3]) + self.gate_biases[1]

    def _compute_gate_loss(self, step: Step, negative: tf.Tensor) -> tf.Tensor:
        """Four BPR terms: the positive ranks higher on relevant parts, the negative on others."""
        positive = step.item_vectors(step.items)
        positive_relevant, gate_context = self._gate_positive(step, positive)
        relevant = negative * tf.sigmoid(tf.matmul(negative, self.gate_kernels[2]) + gate_context)
        positive_irrelevant, irrelevant = positive - positive_relevant, negative - relevant
        pairs = [
            (positive_relevant, positive_irrelevant),
            (irrelevant, relevant),
            (positive_relevant, relevant),
            (irrelevant, positive_irrelevant),
        ]
        margins = [step.score_vectors(other - preferred) for preferred, other in pairs]
        return tf.reduce_mean(tf.nn.softplus(tf.concat(margins, axis=1)))
