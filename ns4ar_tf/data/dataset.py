"""An interaction table as it was read, with its ids."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from ns4ar_tf.data.ids import are_integers, build_vocabulary, normalize_ids
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import make_binary_matrix
from ns4ar_tf.data.table import (
    CLICK,
    FIRST_CUSTOM_EVENT_TYPE,
    IMPRESSION,
    InteractionTable,
    concatenate_tables,
    encode_rows,
)

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class ReadReport:
    """How one file or table was read. Its fields are JSON values."""

    source: str
    rows: int
    columns: dict[str, str] = field(default_factory=dict)  # column name by role
    unused_columns: list[str] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)  # row count by reason
    notes: list[str] = field(default_factory=list)

    def get_warnings(self) -> list[str]:
        """What was dropped or assumed."""
        dropped = [f"dropped {count:,} × {reason}" for reason, count in self.dropped.items()]
        return dropped + self.notes

    def describe(self) -> list[str]:
        """The report as lines of text."""
        roles = ", ".join(f"{role} = {name!r}" for role, name in self.columns.items())
        details = [f"columns: {roles}"] if roles else []
        if self.unused_columns:
            details.append(f"not used: {', '.join(map(repr, self.unused_columns))}")
        details += self.get_warnings()
        return [f"{self.source}: {self.rows:,} rows", *(f"  {detail}" for detail in details)]


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A log before it is split.

    Args:
        name: Names it in messages and results.
        user_ids: Each user index's id, as text.
        item_ids: Each item index's id, as text.
        table: The rows in the source's order. It has partitions if the source was already split.
        event_names: The names of the event types other than clicks and impressions.
        reports: How each source was read.
        schema: What later files of this log are read by.
        integer_users: Whether the caller's user ids were integers.
        integer_items: Whether the caller's item ids were integers.
        files: The resolved paths that were read.
    """

    name: str
    user_ids: np.ndarray
    item_ids: np.ndarray
    table: InteractionTable
    event_names: tuple[str, ...] = ()
    reports: tuple[ReadReport, ...] = ()
    schema: Any = None
    integer_users: bool = False
    integer_items: bool = False
    files: tuple[Path, ...] = ()

    @classmethod
    def from_ids(cls, users: Sequence, items: Sequence) -> Dataset:
        """A data set without rows, for `users` and `items` that exist even without events."""
        return cls(
            "",
            normalize_ids(users),
            normalize_ids(items),
            InteractionTable.from_pairs(np.zeros(0), np.zeros(0)),
            integer_users=are_integers(users),
            integer_items=are_integers(items),
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.user_ids), len(self.item_ids)

    @cached_property
    def has_timestamps(self) -> bool:
        """Whether every click has a timestamp."""
        timestamps = self.table.timestamps
        return timestamps is not None and not (np.isnan(timestamps) & self.table.is_click).any()

    def interactions(self) -> Interactions:
        """The whole log, sorted. A pair that was both shown and clicked is a click."""
        table = self.table if self.has_timestamps else replace(self.table, timestamps=None)
        return Interactions(table.sort(), self.shape, event_names=self.event_names)

    def make_matrix(self, event_type: int = CLICK) -> sparse.csr_array:
        """Users × items, with 1 for each pair that has an event of `event_type`."""
        rows: Any = self.table.event_types == event_type
        rows = slice(None) if rows.all() else rows
        return make_binary_matrix(self.table.users[rows], self.table.items[rows], self.shape)

    def to_frame(self) -> pd.DataFrame:
        """The rows as user, item and click, and time, event, weight and basket where they exist."""
        import pandas as pd

        table = self.table
        event_names = np.array(["click", "impression", *self.event_names], object)
        columns = {
            "user": pd.Categorical.from_codes(table.users, self.user_ids),
            "item": pd.Categorical.from_codes(table.items, self.item_ids),
            "click": table.is_click.astype(np.int8),
            "time": table.timestamps,
            "event": event_names[table.event_types] if self.event_names else None,
            "weight": table.weights,
            "basket": table.baskets,
        }
        return pd.DataFrame({name: cells for name, cells in columns.items() if cells is not None})

    def summary(self) -> dict[str, Any]:
        """Counts of distinct ids and pairs, and what was read and dropped, as JSON values."""
        pair_counts = {
            name: int(self.make_matrix(event_type).nnz)
            for event_type, name in enumerate(self.event_names, FIRST_CUSTOM_EVENT_TYPE)
        }
        click_count = int(self._click_counts[0].sum())
        shown_count = self._count_shown_pairs()
        dropped: Counter[str] = Counter()
        for report in self.reports:
            dropped.update(report.dropped)
        return {
            "name": self.name,
            "users": self.shape[0],
            "items": self.shape[1],
            "clicks": click_count,
            "shown": shown_count,
            "other_events": pair_counts,
            "rows": len(self.table),
            "repeated_rows": len(self.table) - sum(pair_counts.values(), click_count + shown_count),
            "has_times": self.has_timestamps,
            "already_split": self.table.partitions is not None,
            "dropped": dict(dropped),
            "read": [dict(vars(report)) for report in self.reports],
        }

    def describe(self) -> str:
        """The summary as text."""
        summary, (user_counts, item_counts) = self.summary(), self._click_counts
        rows = [
            ("users", summary["users"], _describe_click_counts(user_counts)),
            ("items", summary["items"], _describe_click_counts(item_counts)),
            ("clicks", summary["clicks"], "with times" if self.has_timestamps else "without times"),
            ("shown", summary["shown"], "and not clicked"),
            *((name, count, "used as evidence") for name, count in summary["other_events"].items()),
        ]
        if count := summary["repeated_rows"]:
            remark = "; a pair with both labels is a click" if summary["shown"] else ""
            rows.append(("repeats", count, f"merged{remark}"))
        lines = [f"  {label:<7} {count:>11,}  {remark}" for label, count, remark in rows]
        details = [line for report in self.reports for line in report.describe()]
        return "\n".join([self.name, *lines, *details])

    @cached_property
    def _click_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of clicked pairs of each user, and of each item."""
        clicks = self.make_matrix(CLICK)
        return np.diff(clicks.indptr), clicks.sum(axis=0)

    def _count_shown_pairs(self) -> int:
        impressions = self.make_matrix(IMPRESSION)
        return int(impressions.nnz and (impressions > self.make_matrix(CLICK)).nnz)

    def __repr__(self) -> str:
        return f"<Dataset {self.name}: {self.shape[0]:,} users, {self.shape[1]:,} items>"


def format_list(names: list[str], max_count: int = 6) -> str:
    """The first `max_count` of `names`, and the number of the others."""
    suffix = f" and {len(names) - max_count:,} more" if names[max_count:] else ""
    return ", ".join(names[:max_count]) + suffix


def _describe_click_counts(counts: np.ndarray) -> str:
    text = f"clicks each: median {np.median(counts):g}, most {int(counts.max()):,}"
    zero_count = np.count_nonzero(counts == 0)
    return f"{text}, none for {zero_count:,}" if zero_count else text


def _align_basket_timestamps(table: InteractionTable) -> InteractionTable:
    """Gives the clicks of each basket its latest timestamp, so that no split divides it."""
    if table.baskets is None or table.timestamps is None:
        return table
    rows = np.flatnonzero(table.is_click & (table.baskets >= 0))
    keys, baskets = np.unique(
        encode_rows(table.users[rows], table.baskets[rows]), return_inverse=True
    )
    latest, timestamps = np.full(len(keys), np.nan), table.timestamps.copy()
    np.fmax.at(latest, baskets, timestamps[rows])
    timestamps[rows] = latest[baskets]
    return replace(table, timestamps=timestamps)


def concatenate_datasets(name: str, datasets: list[Dataset]) -> Dataset:
    """The rows of all `datasets` over one sorted vocabulary, under `name`."""
    user_ids, user_indices = build_vocabulary([dataset.user_ids for dataset in datasets])
    item_ids, item_indices = build_vocabulary([dataset.item_ids for dataset in datasets])
    event_names = tuple(dict.fromkeys(name for each in datasets for name in each.event_names))
    tables = []
    for dataset, users, items in zip(datasets, user_indices, item_indices, strict=True):
        table = dataset.table
        if dataset.event_names != event_names:
            codes = [FIRST_CUSTOM_EVENT_TYPE + event_names.index(n) for n in dataset.event_names]
            event_types = np.array([CLICK, IMPRESSION, *codes], np.uint8)[table.event_types]
            table = replace(table, event_types=event_types)
        tables.append(replace(table, users=users[table.users], items=items[table.items]))
    table = concatenate_tables(tables) if len(tables) > 1 else tables[0]
    if table.timestamps is not None and not table.timestamps.flags.owndata:
        table = replace(table, timestamps=table.timestamps.copy())  # the caller may change theirs
    table = _align_basket_timestamps(table)
    return Dataset(
        name,
        user_ids,
        item_ids,
        table,
        event_names,
        reports=tuple(report for dataset in datasets for report in dataset.reports),
        schema=datasets[0].schema,
        integer_users=all(dataset.integer_users for dataset in datasets),
        integer_items=all(dataset.integer_items for dataset in datasets),
        files=tuple(path for dataset in datasets for path in dataset.files),
    )
