"""States in plain words what a user's history says about one item."""

import numpy as np

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import CLICK, IMPRESSION

_UNIT_SECONDS = {"day": 86_400, "hour": 3_600, "minute": 60}


def describe_events(
    history: Interactions, item: int, click_label: str | None, current_time: float | None
) -> list[str]:
    """A line for each type of event on `item`, such as "view: 3 times, last 2 hours ago".

    Args:
        history: One user's events.
        item: An item index.
        click_label: The log's own label of a click, if it has exactly one.
        current_time: The Unix timestamp that ages count from. None leaves the ages out.
    """
    click_verb = "bought" if history.repeats else "clicked"
    prefixes = {
        CLICK: f"{click_label}:" if click_label else click_verb,
        **{code: f"{name}:" for name, code in history.event_types.items()},
        IMPRESSION: "shown",
    }
    facts = []
    for event_type, prefix in prefixes.items():
        events = history.get_events(event_type)
        events = events.select_rows(events.items == item)
        if not (count := len(events.items)):
            continue
        frequency = "once" if count == 1 else f"{count:,} times"
        if not history.has_timestamps or np.isnan(events.times).any():
            frequency = f"at least {frequency}"  # undated repeats are stored as one event
        parts = [f"{prefix} {frequency}"]
        if events.weights is not None and event_type != IMPRESSION:
            parts.append(f"total weight {events.weights.sum(dtype=float):,.7g}")
        if current_time is not None and not np.isnan(events.times).all():
            age = _format_age(current_time - np.nanmax(events.times))
            parts.append(f"last {age} ago" if count > 1 else f"{age} ago")
        facts.append(", ".join(parts))
    return facts


def _format_age(seconds: float) -> str:
    for unit, unit_seconds in _UNIT_SECONDS.items():
        if (count := int(seconds // unit_seconds)) > 0:
            return f"1 {unit}" if count == 1 else f"{count:,} {unit}s"
    return "less than a minute"
