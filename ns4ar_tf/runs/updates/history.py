"""A run's version number and its history of changes, which `metrics.json` holds."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

type Metrics = Mapping[str, Any]
MAX_ENTRIES = 1000  # the oldest are dropped


def get_version(metrics: Metrics) -> int:
    """The version of the run with `metrics`. Training and learning events each give a new one."""
    return metrics.get("version", 1)


def get_next_version(metrics: Metrics) -> int:
    """A version that the run with `metrics` has never had, not even before a rollback."""
    undone = (entry.get("undone_version", 0) for entry in metrics.get("updates", []))
    return max([get_version(metrics), *undone]) + 1


def add_entry(metrics: Metrics, action: str, version: int, **details: Any) -> dict[str, Any]:
    """The entries "version" and "updates" of a run that had `metrics` before `action`.

    Args:
        metrics: Those of the run that is changed or replaced.
        action: "update", "rollback", "train" or "save".
        version: The run's version after `action`.
        **details: Further keys of the history's new entry.
    """
    time = datetime.now(UTC).isoformat(timespec="seconds")
    entries = [*metrics.get("updates", []), {"time": time, "action": action, "version": version}]
    entries[-1] |= details
    return {"version": version, "updates": entries[-MAX_ENTRIES:]}


def get_update_figures(metrics: Metrics) -> list[dict[str, float]]:
    """The gate's figures of each update in `metrics` that had events and was not rolled back."""
    entries = metrics.get("updates", [])
    undone = {entry.get("undone_version") for entry in entries}
    return [
        figures
        for entry in entries
        if (figures := entry.get("gate", {}).get("figures")) and entry["version"] not in undone
    ]
