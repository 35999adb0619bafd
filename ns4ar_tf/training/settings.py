"""Settings of the training loop."""

from typing import Any, Literal

import pydantic

from ns4ar_tf.losses import LOSSES
from ns4ar_tf.settings import Range, Settings, Space, setting


class TrainSettings(Settings):
    loss: str = setting(
        "softmax",
        f"{', '.join(LOSSES.built_in)}, or a class's import path. 'hinge' is the paper's. For a "
        "sampler without a pool, the default is 'bpr'.",
    )
    optimizer: Literal["adam", "sgd"] = setting("adam", "The update rule.")
    learning_rate: float = setting(
        0.025, "The step size; 0.01 with other losses than softmax.", gt=0
    )
    l2: float = setting(1e-4, "The penalty on a batch's layer-0 rows.", ge=0)
    averaging: float = setting(
        0.6, "Decay of the moving average of each epoch's weights.", ge=0, lt=1
    )
    batch_size: int | None = setting(None, "Clicks a step. By default, from the data's size.", ge=1)
    epochs: int = setting(100, "The most passes over the clicks.", ge=1)
    patience: int = setting(4, "Stop once this many epochs gain under 0.2% on validation.", ge=1)
    seed: int = setting(0, "Seeds the initial weights and every draw.", ge=0, lt=2**30)
    cutoffs: tuple[pydantic.PositiveInt, ...] = setting(
        (20,), "Each K to report, as in 20,50. Validation goes by the first.", min_length=1
    )
    valid_users: int = setting(10_000, "The most users to validate on.", ge=1)
    fanout: int = setting(
        0, "Neighbours sampled per node in each step; 0 propagates the whole graph.", ge=0
    )
    mirrored: bool = setting(False, "Train on all of this machine's GPUs.")

    @pydantic.field_validator("cutoffs", mode="before")
    @classmethod
    def _parse_cutoffs(cls, value: Any) -> Any:
        return str(value).replace(",", " ").split() if isinstance(value, int | str) else value

    def space(self) -> Space:
        return {"learning_rate": Range(self.learning_rate / 3, self.learning_rate * 3, log=True)}

    def get_batch_size(self, n_clicks: int) -> int:
        """A step propagates the whole graph, so a fixed step count keeps an epoch linear."""
        requested_size = self.batch_size or max(256, n_clicks / 32)
        steps = -(-n_clicks // requested_size)
        return int(-(-n_clicks // steps))  # equal sizes, so the last batch is not a remainder
