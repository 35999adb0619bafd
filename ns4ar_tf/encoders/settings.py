"""The settings of each encoder, in a separate module so that `--help` imports no TensorFlow."""

from typing import Any, ClassVar, Literal

from ns4ar_tf.settings import Range, Settings, Space, setting

_DIM_HELP = "The embedding dimension."
_LAYERS_HELP = "Rounds of propagation."


class EncoderSettings(Settings):
    # Defaults of training settings with this encoder.
    training_defaults: ClassVar[dict[str, Any]] = {}

    dim: int = setting(64, _DIM_HELP, ge=1, le=4096)
    initializer: Literal["normal", "xavier", "svd"] = setting(
        "normal",
        "How the embedding tables start: 'normal' has deviation 0.1; 'xavier', the default unless "
        "the loss is softmax, is smaller; 'svd' takes the graph's singular vectors.",
    )


class LightGCNSettings(EncoderSettings):
    layers: int = setting(3, _LAYERS_HELP, ge=0, le=16)
    skip_layer_0: bool = setting(False, "Average layers 1..L, as the paper does, and not 0..L.")

    def space(self) -> Space:
        return {"layers": Range(1, 4)}


class NGCFSettings(EncoderSettings):
    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 0.01}

    layers: int = setting(3, _LAYERS_HELP, ge=0, le=16)
    dropout: float = setting(
        0, "The share of each layer's output that training drops. Its authors take 0.1.", ge=0, lt=1
    )

    def space(self) -> Space:
        return {"layers": Range(1, 4)}


class PinSageSettings(EncoderSettings):
    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 0.01}

    dim: int = setting(256, _DIM_HELP, ge=1, le=4096)
    layers: int = setting(2, _LAYERS_HELP, ge=0, le=16)
    walks: int = setting(200, "Random walks from each node.", ge=1, le=10_000)
    walk_neighbours: int = setting(30, "The most visited nodes that a node pools.", ge=1)
    score_scale: float = setting(
        5, "Multiplies the cosine of two outputs into a score; 1 with a hinge loss.", gt=0
    )

    def space(self) -> Space:
        return {"score_scale": Range(0.4 * self.score_scale, 4.0 * self.score_scale, log=True)}
