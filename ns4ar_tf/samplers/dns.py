"""Dynamic negative sampling (Zhang et al., 2013)."""

from ns4ar_tf.samplers.base import Sampler
from ns4ar_tf.samplers.settings import DNSSettings


class DNS(Sampler):
    """Selects the highest-scoring uniform candidates, as the base class does."""

    Settings = DNSSettings
