"""Negative samplers. This module lists them without importing TensorFlow."""

from ns4ar_tf.plugins import Registry
from ns4ar_tf.samplers import settings

SAMPLERS = Registry(
    "sampler",
    base=f"{__name__}.base.Sampler",
    built_in={
        "ns4ar": (f"{__name__}.ns4ar.NS4AR", settings.NS4ARSettings),
        "uniform": (f"{__name__}.uniform.Uniform", settings.UniformSettings),
        "popularity": (f"{__name__}.popularity.Popularity", settings.PopularitySettings),
        "popularity_per_user": (
            f"{__name__}.popularity_per_user.PopularityPerUser",
            settings.PopularitySettings,
        ),
        "in_batch": (f"{__name__}.in_batch.InBatch", settings.PopularitySettings),
        "full": (f"{__name__}.full.Full", settings.PopularitySettings),
        "dns": (f"{__name__}.dns.DNS", settings.DNSSettings),
        "dns_mn": (f"{__name__}.dns_mn.DNSMN", settings.DNSMNSettings),
        "mcns": (f"{__name__}.mcns.MCNS", settings.MCNSSettings),
        "srns": (f"{__name__}.srns.SRNS", settings.SRNSSettings),
        "simns": (f"{__name__}.simns.SimNS", settings.SimNSSettings),
        "recns": (f"{__name__}.recns.RecNS", settings.RecNSSettings),
        "mixgcf": (f"{__name__}.mixgcf.MixGCF", settings.MixGCFSettings),
        "ahns": (f"{__name__}.ahns.AHNS", settings.AHNSSettings),
        "dens": (f"{__name__}.dens.DENS", settings.DENSSettings),
    },
)
