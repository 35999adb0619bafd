"""Compares an update's new events with the run's recent days and updates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import InteractionTable
from ns4ar_tf.data.validation import DAY_SECONDS

type Figures = dict[str, float]

RECENT_COUNT = 28  # of days with events, and of updates
_MIN_RECORDS = 3  # a figure with fewer earlier values has no limit
# The limit of the volume is the largest of these multiples of earlier volumes and this count.
_MEDIAN_VOLUME_FACTOR, _MAX_VOLUME_FACTOR, _MIN_VOLUME_LIMIT = 5, 2, 100
_LOW_VOLUME_FRACTION = 0.25  # of the least earlier volume, below which there is a warning
# The limit of a share has this multiple of the odds of the largest earlier one, or of this share.
_ODDS_FACTOR, _MIN_REFERENCE_SHARE = 8, 0.05
# Shares vary too much to be judged in fewer events than this, or than this part of a median day.
_MIN_EVENTS, _MIN_DAY_FRACTION = 50, 0.25
_SHARE_DESCRIPTIONS = {
    "new_user_share": "are by new users",
    "new_item_share": "are on new items",
    "top_user_share": "are by one user",
    "top_item_share": "are on one item",
    "click_share": "are clicks",
    "non_click_share": "are not clicks",
}


def check_events(
    events: InteractionTable,
    before: Interactions,
    current_time: float | None,
    earlier_updates: Sequence[Figures],
) -> dict[str, Any]:
    """The "figures" of `events`, their "limits", and "violations" and "warnings" as sentences.

    Args:
        events: The events that are new to the run, in the numbering of `before`.
        before: The run's interactions.
        current_time: The Unix time at which `before` ends, or None if it has no dates.
        earlier_updates: The "figures" of the run's updates, oldest first.
    """
    figures, records = _measure_events(events, before, current_time)
    records += earlier_updates[-RECENT_COUNT:]
    report: dict[str, Any] = {"figures": figures, "limits": {}, "violations": [], "warnings": []}
    if not figures or len(records) < _MIN_RECORDS:
        return report
    volumes = [record["events_per_day"] for record in records]
    volume, median_volume = figures["events_per_day"], float(np.median(volumes))
    comparison = f"It has {volume:,.0f} new events a day, and the run's recent days had"
    report["limits"]["events_per_day"] = max(
        _MEDIAN_VOLUME_FACTOR * median_volume, _MAX_VOLUME_FACTOR * max(volumes), _MIN_VOLUME_LIMIT
    )
    if volume > report["limits"]["events_per_day"]:
        report["violations"].append(f"{comparison} at most {max(volumes):,.0f}.")
    if volume < _LOW_VOLUME_FRACTION * min(volumes):  # no violation: the rest can be sent later
        report["warnings"].append(f"{comparison} at least {min(volumes):,.0f}.")

    min_events = max(_MIN_EVENTS, _MIN_DAY_FRACTION * median_volume)
    records = [record for record in records if record["events"] >= min_events]
    if figures["events"] < min_events or len(records) < _MIN_RECORDS:
        return report
    for name, description in _SHARE_DESCRIPTIONS.items():
        highest = max(record[name] for record in records)
        if name == "non_click_share" and not highest:  # a run may get its first impressions
            continue
        reference = max(highest, _MIN_REFERENCE_SHARE)
        limit = _ODDS_FACTOR * reference / (_ODDS_FACTOR * reference + (1 - reference))
        report["limits"][name] = limit
        if figures[name] > limit:
            report["violations"].append(
                f"{figures[name]:.1%} of its new events {description}, and the run's recent days "
                f"had at most {highest:.1%}."
            )
    return report


def _measure_events(
    events: InteractionTable, before: Interactions, current_time: float | None
) -> tuple[Figures, list[Figures]]:
    """The figures of `events`, and those of each recent day of `before` up to `current_time`."""
    known, has_dates = before.table, current_time is not None
    if has_dates and events.timestamps is not None:
        events = events.select_rows(~np.isnan(events.timestamps))
    if not len(events):
        return {}, []
    days, known_days = (_get_days(table, has_dates) for table in (events, known))
    is_new, first_days = {}, {}
    for column, size in zip(("users", "items"), before.shape, strict=True):
        indices = getattr(events, column)
        first_days[column] = _find_first_days(getattr(known, column), known_days, size)
        is_first_day = days == _find_first_days(indices, days, size)[indices]
        is_new[column] = is_first_day & np.isinf(first_days[column][indices])
    if current_time is None:
        return _compute_figures(events, is_new, 1), []

    last_day, records = current_time // DAY_SECONDS, []
    is_past = known_days <= last_day
    active_days = np.flatnonzero(np.bincount(np.maximum(known_days[is_past], 0).astype(np.int32)))
    recent_days = active_days[1:][-RECENT_COUNT:]  # on the first day, everything is new
    for day in recent_days.astype(np.float32):
        table = known.select_rows(np.flatnonzero(known_days == day))  # faster than by the mask
        was_new = {column: first_days[column][getattr(table, column)] == day for column in is_new}
        records.append(_compute_figures(table, was_new, 1))
    # Events that are dated within the run's own period add to the volume, and not to its days.
    day_count = max(len(np.unique(days[days >= last_day])), 1)
    return _compute_figures(events, is_new, day_count), records


def _get_days(table: InteractionTable, has_dates: bool) -> np.ndarray:
    """Each row's UTC day since 1970, or NaN for a row without a time. All 0 without dates."""
    if not has_dates or table.timestamps is None:
        return np.zeros(len(table), np.float32)
    days = table.timestamps / DAY_SECONDS
    return np.floor(days, out=days).astype(np.float32)


def _find_first_days(indices: np.ndarray, days: np.ndarray, size: int) -> np.ndarray:
    """[size]: the least of the `days` of each of `indices`, and infinity for an absent index."""
    first_days = np.full(size, np.inf, np.float32)
    np.fmin.at(first_days, indices, days)
    return first_days


def _compute_figures(
    events: InteractionTable, is_new: Mapping[str, np.ndarray], day_count: int
) -> Figures:
    """`is_new` has, for "users" and "items", whether each event is on the first day of its own."""
    click_share = float(events.is_click.mean())
    return {
        "events": len(events),
        "events_per_day": len(events) / day_count,
        "new_user_share": float(is_new["users"].mean()),
        "new_item_share": float(is_new["items"].mean()),
        "top_user_share": float(np.bincount(events.users).max() / len(events)),
        "top_item_share": float(np.bincount(events.items).max() / len(events)),
        "click_share": click_share,
        "non_click_share": 1 - click_share,
    }
