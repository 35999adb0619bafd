"""What the reranker reads beside the signals. To add a feature, yield its scorer here."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import make_binary_matrix
from ns4ar_tf.data.table import CLICK
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.item_to_item import ItemToGroup, ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.signals.event_types import EventHistory
from ns4ar_tf.signals.popularity import compute_log_popularity
from ns4ar_tf.signals.time_scales import Timeline

# Mean lives over the reranker's time scale: of the user's own events, and of an item's.
_HISTORY_LIVES = {"short": 0.2, "medium": 1, "long": 5, "all": 1000}
_TREND_LIVES = {"instant": 0.01, "short": 0.06, "medium": 0.3, "long": 2}
_PRIOR_USERS = 5  # a pseudo-count for each item, at the mean rate
type Features = Iterator[tuple[str, Scorer]]


def fit_features(data: Interactions, time_scale: float | None) -> dict[str, Scorer]:
    """The features that `data` allows, by name.

    Args:
        data: The training data.
        time_scale: How long a list is used, in the unit of the timestamps. None without them.
    """
    timeline = Timeline(data) if data.has_timestamps else None
    features: dict[str, Scorer] = {}
    for event_name in (None, *data.event_names):
        histories = _make_histories(event_name, timeline, time_scale or 1)
        for name, scorer in (
            *_fit_user_features(data, event_name, histories),
            *_fit_item_features(data, event_name, timeline, time_scale or 1),
        ):
            features[f"{name}[{event_name}]" if event_name else name] = scorer
    return features


def _make_histories(
    event_name: str | None, timeline: Timeline | None, time_scale: float
) -> dict[str, ItemToItem]:
    """The logarithms of the user's counts of one event type: distinct, and decayed at each rate."""
    histories = {"distinct": ItemToItem(gain=1, event_name=event_name)}
    for label, life in _HISTORY_LIVES.items() if timeline else ():
        assert timeline is not None
        histories[label] = ItemToItem(
            mean_life=life * time_scale,
            gain=1 if label == "all" else 10,
            event_name=event_name,
            reference_time=timeline.reference_time,
        )
    return histories


def _fit_user_features(
    data: Interactions, event_name: str | None, histories: dict[str, ItemToItem]
) -> Features:
    """The user's counts on the item itself, in its categories, and on any item."""
    if EventHistory(data, event_name).applies() if event_name else data.repeats:
        yield from ((f"pair_count_{label}", scorer) for label, scorer in histories.items())
    groupings = {"user": np.zeros(data.n_items, np.int32)}
    for column, codes in data.categories.items():
        groupings[f"category({column})"] = codes[: data.n_items]
    for name, codes in groupings.items():
        items = np.flatnonzero(codes >= 0)
        # An item without a category takes the last column, which is empty.
        groups = np.where(codes < 0, codes.max() + 1, codes).astype(np.int32)
        matrix = make_binary_matrix(items, codes[items], (data.n_items, int(codes.max()) + 2))
        for label, history in histories.items():
            fields = vars(replace(history, matrix=matrix))
            yield f"{name}_count_{label}", ItemToGroup(**fields, groups=groups)


def _fit_item_features(
    data: Interactions, event_name: str | None, timeline: Timeline | None, time_scale: float
) -> Features:
    """The item's popularity, trends and age, and its rate of repurchase or of conversion."""
    event_type = data.event_types[event_name] if event_name else CLICK
    pairs = data.get_matrix(event_type)
    user_counts = np.bincount(pairs.indices, minlength=data.n_items)
    if event_name:
        converted_counts = pairs.multiply(data.clicks).sum(axis=0)
        yield "item_popularity", PerItem(compute_log_popularity(data, event_type))
        yield "item_conversion_rate", _smooth_rate(converted_counts, user_counts)
    if timeline is None:
        return
    events = data.get_events(event_type)
    for label, life in _TREND_LIVES.items():
        log_counts = timeline.compute_log_counts(event_type, life * time_scale)
        yield f"item_trend_{label}", PerItem(log_counts)
    if not event_name:
        repeat_counts = np.bincount(events.items[~events.is_first], minlength=data.n_items)
        yield "item_repurchase_rate", _smooth_rate(repeat_counts, user_counts)
    if not event_name and timeline.reference_time is not None:
        ages = np.zeros(data.n_items)
        np.maximum.at(ages, events.items, events.get_ages(timeline.reference_time))
        yield (
            "item_age",
            PerItem(np.log1p(100 * np.minimum(ages / time_scale, 3), dtype=np.float32)),
        )


def _smooth_rate(counts: np.ndarray, user_counts: np.ndarray) -> PerItem:
    """The logarithm of each item's `counts` per user, shrunk towards the mean rate."""
    mean_rate = (counts.sum() + 1) / (user_counts.sum() + 1)
    rates = (counts + _PRIOR_USERS * mean_rate) / (user_counts + _PRIOR_USERS)
    return PerItem(np.log(rates / mean_rate, dtype=np.float32))
