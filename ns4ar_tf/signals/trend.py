"""How much an item has been clicked lately."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from ns4ar_tf.data.table import CLICK
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.signals.base import Signal
from ns4ar_tf.signals.time_scales import Timeline


class Trend(Signal):
    """The logarithm of an item's clicks, each decayed by its age."""

    relative_life: ClassVar[float] = 1 / 3  # the default mean life, over the timeline's recent span

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.data)

    def applies(self) -> bool:
        return self.data.has_timestamps

    def fit(self, mean_life: float | None = None) -> PerItem:
        mean_life = mean_life or self.relative_life * self.timeline.recent_span
        return PerItem(self.timeline.compute_log_counts(CLICK, mean_life))


class SlowTrend(Trend):
    relative_life = 2


class FittedTrend(Trend):
    """The trend at the mean life that validates best."""

    @cached_property
    def choices(self) -> Mapping[str, Sequence[Any]]:  # type: ignore[override]
        return {"mean_life": self.timeline.mean_lives}
