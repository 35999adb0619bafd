"""AHNS (Lai et al., 2024): the higher the positive's score, the lower the negative's."""

from ns4ar_tf.backend import tf
from ns4ar_tf.samplers.base import Sampler
from ns4ar_tf.samplers.settings import AHNSSettings
from ns4ar_tf.samplers.step import Choice, Step, select_hardest


class AHNS(Sampler):
    Settings = AHNSSettings

    def select(self, step: Step) -> Choice:
        candidates = step.batch["candidates"]
        # Clamped so that positives below the pole still get the hardest negatives.
        denominator = tf.maximum(step.peek_positive() + self.settings.hardness_offset, 1e-3)
        distance = tf.abs(step.peek(candidates) - self.settings.hardness_scale / denominator)
        return step.choose(select_hardest(candidates, -distance, self.settings.negatives))
