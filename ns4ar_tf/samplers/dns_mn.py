"""DNS(M, N) (Shi et al., 2023): a uniform draw among the M hardest of N uniform candidates."""

from ns4ar_tf.backend import tf
from ns4ar_tf.samplers.base import Sampler
from ns4ar_tf.samplers.settings import DNSMNSettings
from ns4ar_tf.samplers.step import Choice, Step, select_hardest


class DNSMN(Sampler):
    Settings = DNSMNSettings

    def select(self, step: Step) -> Choice:
        candidates, k = step.batch["candidates"], self.settings.negatives
        size = min(max(self.settings.hardest, k), candidates.shape[1])
        hardest = select_hardest(candidates, step.peek(candidates), size)
        return step.choose(select_hardest(hardest, step.uniform(tf.shape(hardest)), k))
