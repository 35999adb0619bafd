"""Signals from an event type other than the click, such as views. Each type has its own."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.signals.affinity import AFFINITY_GAIN, get_similarity
from ns4ar_tf.signals.base import Signal
from ns4ar_tf.signals.popularity import compute_log_popularity
from ns4ar_tf.signals.time_scales import Timeline


class EventSignal(Signal):
    """It is fitted once for each event type, and named as in `event_history[view]`.

    Args:
        data: The training data.
        event_name: One of its `event_names`.
    """

    def __init__(self, data: Interactions, event_name: str) -> None:
        super().__init__(data)
        self.event_name, self.event_type = event_name, data.event_types[event_name]

    def applies(self) -> bool:
        return self.data.get_matrix(self.event_type).nnz > 0


class EventHistory(EventSignal):
    """1 for an item on which the user had the event."""

    def applies(self) -> bool:
        # If a log without times gives each pair one label, no held-out click has the event. Its
        # weight would then say how the log was written, and nothing about the user.
        pairs = self.data.get_matrix(self.event_type)
        return (pairs if self.data.has_timestamps else pairs.multiply(self.data.clicks)).nnz > 0

    def fit(self) -> ItemToItem:
        return ItemToItem(event_name=self.event_name)


class EventPopularity(EventSignal):
    """The logarithm of the number of users who had the event on an item."""

    def fit(self) -> PerItem:
        return PerItem(compute_log_popularity(self.data, self.event_type))


class EventAffinity(EventSignal):
    """The affinity of the user's events of this type, through this type's graph."""

    def fit(self) -> ItemToItem:
        matrix = get_similarity(self.data, self.event_type)
        return ItemToItem(matrix, standardized=True, gain=AFFINITY_GAIN, event_name=self.event_name)


class ClickAffinity(EventSignal):
    """The affinity of the user's clicks, through this type's graph."""

    def fit(self) -> ItemToItem:
        matrix = get_similarity(self.data, self.event_type)
        return ItemToItem(matrix, standardized=True, gain=AFFINITY_GAIN)


class _DecayedEventSignal(EventSignal):
    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.data)

    @cached_property
    def choices(self) -> Mapping[str, Sequence[Any]]:  # type: ignore[override]
        return {"mean_life": self.timeline.mean_lives}

    def applies(self) -> bool:
        events = self.data.get_events(self.event_type)
        return self.data.has_timestamps and bool(np.isfinite(events.times).any())


class EventRecency(_DecayedEventSignal):
    """How often the user had the event on an item, each time decayed by its age."""

    def fit(self, mean_life: float) -> ItemToItem:
        return ItemToItem(
            mean_life=mean_life,
            gain=1,
            event_name=self.event_name,
            reference_time=self.timeline.reference_time,
        )


class EventTrend(_DecayedEventSignal):
    """The logarithm of an item's events of this type, each decayed by its age."""

    def fit(self, mean_life: float) -> PerItem:
        return PerItem(self.timeline.compute_log_counts(self.event_type, mean_life))
