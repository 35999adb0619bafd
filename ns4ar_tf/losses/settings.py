"""The settings of each loss, in a separate module so that `--help` imports no TensorFlow."""

from typing import Any, ClassVar

from ns4ar_tf.settings import Range, Settings, Space, setting


class LossSettings(Settings):
    # Whether scores are cosines over `temperature`, and the loss takes many weighted negatives.
    is_softmax: ClassVar[bool] = False
    # Defaults of other settings under this loss.
    training_defaults: ClassVar[dict[str, Any]] = {
        "pool": 0,
        "core_share": 0.1,
        "learning_rate": 0.01,
        # Large initial values give noisy inner products, which slow convergence.
        "initializer": "xavier",
    }

    margin: float = setting(0.1, "The margin of the hinge losses: the paper's gamma.", ge=0)
    temperature: float = setting(0.15, "Divides the cosines of the softmax loss.", ge=0.03)
    hardest_of: int = setting(
        64, "M: rank_bpr estimates the loss on the hardest of this many negatives.", ge=1, le=4096
    )

    def space(self) -> Space:
        return {"l2": Range(1e-6, 1e-3, log=True)}


class BPRSettings(LossSettings):
    def space(self) -> Space:
        return {"l2": Range(1e-5, 1e-2, log=True)}


class RankBPRSettings(BPRSettings):
    training_defaults: ClassVar[dict[str, Any]] = LossSettings.training_defaults | {
        "pool": 64,
        "core_share": 0,
        "popularity_power": 0,
        "half_rank": 2,
        "l2": 3e-3,
    }

    def space(self) -> Space:
        return super().space() | {"hardest_of": Range(4, 256, log=True)}


class HingeSettings(LossSettings):
    # The margin assumes unscaled cosines, if the encoder's scores are cosines.
    training_defaults: ClassVar[dict[str, Any]] = LossSettings.training_defaults | {
        "score_scale": 1
    }


class SoftmaxSettings(LossSettings):
    is_softmax: ClassVar[bool] = True
    training_defaults: ClassVar[dict[str, Any]] = {}

    def space(self) -> Space:
        return super().space() | {"temperature": Range(0.08, 0.5, log=True)}
