"""Losses. This module lists them without importing TensorFlow."""

from ns4ar_tf.losses import settings
from ns4ar_tf.plugins import Registry

LOSSES = Registry(
    "loss",
    base=f"{__name__}.base.Loss",
    built_in={
        "softmax": (f"{__name__}.softmax.Softmax", settings.SoftmaxSettings),
        "bpr": (f"{__name__}.bpr.BPR", settings.BPRSettings),
        "rank_bpr": (f"{__name__}.rank_bpr.RankBPR", settings.RankBPRSettings),
        "hinge": (f"{__name__}.hinge.Hinge", settings.HingeSettings),
        "pairwise_hinge": (f"{__name__}.hinge.PairwiseHinge", settings.HingeSettings),
    },
)
