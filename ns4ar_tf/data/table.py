"""The interaction table: one row for each event."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise

import numpy as np

CLICK, IMPRESSION, FIRST_CUSTOM_EVENT_TYPE = range(3)
TRAIN, VALID, TEST, UNUSED = range(4)
BATCH_ROWS = 1 << 19  # of a pass over a large table, whose temporary arrays then fit the cache
# The cell of an optional column in the rows of a table that lacks that column.
_FILL_VALUES = {"timestamps": np.nan, "weights": 1, "baskets": -1, "partitions": TRAIN}


@dataclass(frozen=True, eq=False)
class InteractionTable:
    """Columns of equal length.

    Args:
        users: int32 user indices.
        items: int32 item indices.
        event_types: uint8. CLICK is what the model predicts, and IMPRESSION an item that was shown.
            Higher codes index the names of the other event types, from FIRST_CUSTOM_EVENT_TYPE.
        timestamps: float64 Unix seconds or positions in a history, with NaN for a row without one.
        weights: float32 strengths, such as quantities.
        baskets: int32 codes that the rows of one order share, with -1 for a row without one.
        partitions: uint8 TRAIN, VALID, TEST or UNUSED. None puts every row in TRAIN.
    """

    users: np.ndarray
    items: np.ndarray
    event_types: np.ndarray
    timestamps: np.ndarray | None = None
    weights: np.ndarray | None = None
    baskets: np.ndarray | None = None
    partitions: np.ndarray | None = None

    @classmethod
    def from_pairs(
        cls,
        users: np.ndarray,
        items: np.ndarray,
        timestamps: np.ndarray | None = None,
        event_type: int = CLICK,
    ) -> InteractionTable:
        """A row of `event_type` for each entry of `users`, `items` and `timestamps`."""
        return cls(
            np.asarray(users, np.int32),
            np.asarray(items, np.int32),
            np.full(len(users), event_type, np.uint8),
            None if timestamps is None else np.asarray(timestamps, np.float64),
        )

    def __len__(self) -> int:
        return len(self.users)

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The columns that are not None, by name."""
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: column for name, column in columns.items() if column is not None}

    @property
    def is_click(self) -> np.ndarray:
        return self.event_types == CLICK

    def select_rows(self, rows: np.ndarray | slice) -> InteractionTable:
        """The table of `rows`: a boolean mask, row indices or a slice."""
        return InteractionTable(**{name: column[rows] for name, column in self.columns.items()})

    def select_users(self, users: np.ndarray) -> InteractionTable:
        """The rows of `users` in a sorted table. Each user's index becomes their position there."""
        users = users.astype(self.users.dtype)  # or NumPy converts the whole column to search it
        starts = self.users.searchsorted(users)
        row_counts = self.users.searchsorted(users, "right") - starts
        new_starts = np.cumsum(row_counts) - row_counts
        rows = np.repeat(starts - new_starts, row_counts) + np.arange(row_counts.sum())
        new_users = np.repeat(np.arange(len(users), dtype=np.int32), row_counts)
        return replace(self.select_rows(rows), users=new_users)

    def sort(self) -> InteractionTable:
        """The table by user, timestamp and item. Equal rows become one, with their total weight."""
        if len(self) <= BATCH_ROWS:
            return self._sort_batch()
        keys = np.arange(len(self))  # the user in the high 32 bits, and the row in the low ones
        for start in range(0, len(self), BATCH_ROWS):
            rows = slice(start, start + BATCH_ROWS)
            keys[rows] |= self.users[rows].astype(np.int64) << 32
        keys.sort()
        starts = keys.searchsorted(keys[::BATCH_ROWS] >> 32 << 32)
        columns = {name: np.empty(len(self), column.dtype) for name, column in self.columns.items()}
        row_count = 0
        for rows in _make_slices(starts, len(self)):
            batch = self.select_rows(keys[rows] & 0xFFFFFFFF)._sort_batch()
            for name, column in batch.columns.items():
                columns[name][row_count : row_count + len(batch)] = column
            row_count += len(batch)
        return InteractionTable(**columns).select_rows(slice(row_count))

    def merge(self, other: InteractionTable) -> InteractionTable:
        """`self.append(other).sort()` for a sorted table. Only the users of `other` are sorted."""
        is_changed = np.isin(self.users, other.users, kind="table")
        changed = self.select_rows(is_changed).append(other).sort()
        indices = self.users[~is_changed].searchsorted(changed.users)
        return InteractionTable(
            **{
                name: np.insert(self._get_column(name, rows.dtype)[~is_changed], indices, rows)
                for name, rows in changed.columns.items()
            }
        )

    def append(self, other: InteractionTable) -> InteractionTable:
        """As `concatenate_tables`, for an `other` table that shares this one's basket codes."""
        table = concatenate_tables([self, other])
        if table.baskets is not None and other.baskets is not None:
            table.baskets[len(self) :] = other.baskets
        return table

    def split_by_users(self) -> list[slice]:
        """Slices of a sorted table that have about BATCH_ROWS rows each, and divide no user."""
        return _make_slices(self.users.searchsorted(self.users[::BATCH_ROWS]), len(self))

    def _sort_batch(self) -> InteractionTable:
        keys = encode_rows(*self._get_event_columns(), self.baskets, self.partitions)
        order = np.argsort(keys)
        is_first = find_group_starts(keys[order])
        table = self.select_rows(order[is_first])
        if self.weights is None or is_first.all():
            return table
        totals = np.add.reduceat(self.weights[order], np.flatnonzero(is_first), dtype=np.float64)
        return replace(table, weights=totals.astype(np.float32))

    def find_events_in(self, other: InteractionTable) -> np.ndarray:
        """For each row, whether `other` has one of the same user, timestamp, item and type."""
        keys = encode_rows(*concatenate_tables([self, other])._get_event_columns())
        return np.isin(keys[: len(self)], keys[len(self) :])

    def _get_column(self, name: str, dtype: np.dtype) -> np.ndarray:
        column = getattr(self, name)
        return np.full(len(self), _FILL_VALUES[name], dtype) if column is None else column

    def _get_event_columns(self) -> tuple[np.ndarray | None, ...]:
        return self.users, self.timestamps, self.items, self.event_types


def _make_slices(starts: np.ndarray, row_count: int) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(np.union1d(starts, [row_count]).astype(int))]


def concatenate_tables(tables: Sequence[InteractionTable]) -> InteractionTable:
    """The rows of all `tables`, which share their user and item indices but no basket."""
    dtypes = {name: column.dtype for table in tables for name, column in table.columns.items()}
    chunks: dict[str, list[np.ndarray]] = {name: [] for name in dtypes}
    basket_count = 0
    for table in tables:
        columns = {name: table._get_column(name, dtype) for name, dtype in dtypes.items()}
        if table.baskets is not None:
            columns["baskets"] = np.where(table.baskets < 0, -1, table.baskets + basket_count)
            basket_count += int(table.baskets.max(initial=-1)) + 1
        for name, column in columns.items():
            chunks[name].append(column)
    return InteractionTable(**{name: np.concatenate(chunks[name]) for name in chunks})


def encode_rows(*columns: np.ndarray | None) -> np.ndarray:
    """One int64 for each row of `columns`, in their order. It sorts faster than `np.lexsort`."""
    keys: np.ndarray = np.zeros(1, np.int64)
    for column in columns:
        if column is None:
            continue
        codes = np.unique(column, return_inverse=True)[1] if column.dtype.kind == "f" else column
        lowest, highest = int(codes.min(initial=0)), int(codes.max(initial=0))
        cardinality = highest - lowest + 1
        if (int(keys.max(initial=0)) + 1) * cardinality >= 2**63:
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys * cardinality - lowest + codes
    return keys


def find_group_starts(*columns: np.ndarray) -> np.ndarray:
    """Whether each row of `columns` differs from the one before it."""
    is_start = np.zeros(len(columns[0]), bool)
    is_start[:1] = True
    for column in columns:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start
