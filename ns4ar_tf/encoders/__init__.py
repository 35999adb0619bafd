"""Graph encoders. This module lists them without importing TensorFlow."""

from ns4ar_tf.encoders import settings
from ns4ar_tf.plugins import Registry

ENCODERS = Registry(
    "encoder",
    base=f"{__name__}.base.Encoder",
    built_in={
        "lightgcn": (f"{__name__}.lightgcn.LightGCN", settings.LightGCNSettings),
        "pinsage": (f"{__name__}.pinsage.PinSage", settings.PinSageSettings),
        "ngcf": (f"{__name__}.ngcf.NGCF", settings.NGCFSettings),
        "mf": (f"{__name__}.base.Encoder", settings.EncoderSettings),
    },
)
