from examples.shown_first import ShownFirst
from examples.squared_hinge import SquaredHinge
from examples.xsimgcl import XSimGCL
from ns4ar_tf.encoders import ENCODERS
from ns4ar_tf.losses import LOSSES
from ns4ar_tf.samplers import SAMPLERS
from ns4ar_tf.testing import EncoderContract, LossContract, SamplerContract

for name in SAMPLERS.built_in:
    globals()[f"Test_{name}"] = type(name, (SamplerContract,), {"sampler": name})
for name in ENCODERS.built_in:
    globals()[f"Test_{name}"] = type(name, (EncoderContract,), {"encoder": name})
for name in LOSSES.built_in:
    globals()[f"Test_{name}"] = type(name, (LossContract,), {"loss": name})


class TestPaperPreset(SamplerContract):
    sampler = "ns4ar"
    settings = {"preset": "paper"}  # noqa: RUF012


class TestMessageDropout(EncoderContract):
    encoder = "ngcf"
    settings = {"dropout": 0.1}  # noqa: RUF012


class TestSingularVectors(EncoderContract):
    encoder = "lightgcn"
    settings = {"initializer": "svd"}  # noqa: RUF012


class TestExample(SamplerContract):
    sampler = ShownFirst


class TestExampleEncoder(EncoderContract):
    encoder = XSimGCL


class TestExampleLoss(LossContract):
    loss = SquaredHinge
