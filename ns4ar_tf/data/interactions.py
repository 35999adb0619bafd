"""A view of the interaction table, which derives the matrices that models learn from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from ns4ar_tf.data.events import Events
from ns4ar_tf.data.matrices import (
    get_row_indices,
    hash_matrices,
    resize_matrix,
    select_matrix_rows,
    subtract_pairs,
    sum_by_pair,
)
from ns4ar_tf.data.table import (
    CLICK,
    FIRST_CUSTOM_EVENT_TYPE,
    IMPRESSION,
    UNUSED,
    InteractionTable,
    concatenate_tables,
    find_group_starts,
)


@dataclass(frozen=True, eq=False)
class Interactions:
    """The rows of `table` that lie within `shape` and `max_partition`.

    Args:
        table: Sorted. If it has timestamps, every click has one.
        shape: The numbers of users and of items.
        max_partition: The last partition that is visible.
        repeats: Whether a repeated click on an item is a target.
        event_names: The names of the event types other than clicks and impressions.
        features: [items, features], from the item table.
        user_features: [users, features], from the user table.
        categories: Each item's code or -1, by the name of each categorical column of its table.
        is_sample: Whether these are a sample of a log's users, whose model serves all by history.
        population: All users of that log, if `count_by_item` is to count them.
    """

    table: InteractionTable
    shape: tuple[int, int]
    max_partition: int = UNUSED
    repeats: bool = False
    event_names: tuple[str, ...] = ()
    features: sparse.csr_array | None = None
    user_features: sparse.csr_array | None = None
    categories: dict[str, np.ndarray] = field(default_factory=dict)
    is_sample: bool = False
    population: Interactions | None = None
    _matrices: dict[int, sparse.csr_array] = field(default_factory=dict, init=False, repr=False)
    _events: dict[int, Events] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_matrices(
        cls, clicks: sparse.csr_array, shown: sparse.csr_array | None = None
    ) -> Interactions:
        """The pairs of `clicks` and `shown`, both users × items, without timestamps."""
        tables = [
            InteractionTable.from_pairs(get_row_indices(matrix), matrix.indices, None, event_type)
            for event_type, matrix in ((CLICK, clicks), (IMPRESSION, shown))
            if matrix is not None
        ]
        return cls(concatenate_tables(tables).sort(), clicks.shape)

    @property
    def n_users(self) -> int:
        return int(self.shape[0])

    @property
    def n_items(self) -> int:
        return int(self.shape[1])

    @property
    def has_timestamps(self) -> bool:
        return self.table.timestamps is not None

    @cached_property
    def row_mask(self) -> np.ndarray:
        """Whether each row of `table` is in this view."""
        table = self.table
        mask = (table.users < self.n_users) & (table.items < self.n_items)
        return mask if table.partitions is None else mask & (table.partitions <= self.max_partition)

    @property
    def event_types(self) -> dict[str, int]:
        """The code of each of `event_names`."""
        return {name: code for code, name in enumerate(self.event_names, FIRST_CUSTOM_EVENT_TYPE)}

    def get_matrix(self, event_type: int) -> sparse.csr_array:
        """Users × items, with 1 for each pair that has an event of `event_type`."""
        if event_type not in self._matrices:
            rows = self._find_rows(event_type)
            users, items = self.table.users[rows], self.table.items[rows]
            matrix = sum_by_pair(users, items, np.broadcast_to(1, len(users)), self.shape)
            matrix.data[:] = 1
            self._matrices[event_type] = matrix
        return self._matrices[event_type]

    def get_events(self, event_type: int) -> Events:
        """Each user's events of `event_type` in order. Without timestamps, their times are 0."""
        if event_type not in self._events:
            table = self.table.select_rows(self._find_rows(event_type))
            times = np.zeros(len(table)) if table.timestamps is None else table.timestamps
            events = Events(table.users, table.items, times, self.n_users, table.weights)
            is_first = find_group_starts(table.users, table.items, times)  # or two partitions'
            self._events[event_type] = events if is_first.all() else events.select_rows(is_first)
        return self._events[event_type]

    def _find_rows(self, event_type: int) -> np.ndarray | slice:
        """A slice if every row is such an event, so that a large table is not copied."""
        mask = self.row_mask & (self.table.event_types == event_type)
        return slice(None) if mask.all() else mask

    @property
    def clicks(self) -> sparse.csr_array:
        """Users × items, with 1 for each clicked pair."""
        return self.get_matrix(CLICK)

    @cached_property
    def shown(self) -> sparse.csr_array:
        """Users × items, with 1 for each pair that was shown and not clicked."""
        impressions = self.get_matrix(IMPRESSION)
        return subtract_pairs(impressions, self.clicks) if impressions.nnz else impressions

    @property
    def events(self) -> Events | None:
        """Each user's clicks in order, with repeats. None without timestamps."""
        return self.get_events(CLICK) if self.has_timestamps else None

    @cached_property
    def clickers(self) -> sparse.csr_array:
        """Items × users."""
        return self.clicks.T.tocsr()

    @cached_property
    def activity(self) -> np.ndarray:
        """The number of items that each user clicked."""
        return np.diff(self.clicks.indptr)

    @cached_property
    def popularity(self) -> np.ndarray:
        """The number of users who clicked each item."""
        return np.bincount(self.clicks.indices, minlength=self.n_items)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of `clicks` and `shown`."""
        return hash_matrices(self.clicks, self.shown)

    @property
    def click_count(self) -> int:
        """With repeats, if there are timestamps."""
        return len(self.events.items) if self.events else int(self.clicks.nnz)

    @property
    def row_count(self) -> int:
        return int(np.count_nonzero(self.row_mask))

    @property
    def excluded_items(self) -> sparse.csr_array:
        """Users × items: the pairs that are neither predicted nor recommended."""
        return sparse.csr_array(self.shape, dtype=np.float32) if self.repeats else self.clicks

    def count_by_item(self, count: Callable[[Interactions], np.ndarray]) -> np.ndarray:
        """`count(self)`, or with a `population` the mean that it has in samples of this size.

        Args:
            count: Gives [items], a sum over the users of its argument.
        """
        if (population := self.population) is None:
            return count(self)
        totals = np.zeros(self.n_items)
        for rows in population.table.split_by_users():
            table = population.table.select_rows(rows)
            table = replace(table, users=table.users - table.users[0])
            totals += count(
                replace(population, table=table, shape=(table.users[-1] + 1, len(totals)))
            )
        return totals * (self.n_users / population.n_users)

    def select_sample(self, users: np.ndarray | None) -> Interactions:
        """The sample of `users`, in that order. With None, this view."""
        return self if users is None else replace(self.select_users(users), is_sample=True)

    def select_users(self, users: np.ndarray) -> Interactions:
        """A row for each of `users`, in that order. An index outside this view has no events."""
        table = self.table.select_users(np.where(users < self.n_users, users, -1))
        features = self.user_features
        return replace(
            self,
            table=table,
            shape=(len(users), self.n_items),
            user_features=None if features is None else select_matrix_rows(features, users),
        )

    def resize(self, shape: tuple[int, int]) -> Interactions:
        """The view with `shape`, which hides the later users and items or adds further ones."""
        if shape == self.shape:
            return self
        user_features, features = (
            None if matrix is None else resize_matrix(matrix, (row_count, matrix.shape[1]))
            for matrix, row_count in zip((self.user_features, self.features), shape, strict=True)
        )
        return replace(self, shape=shape, features=features, user_features=user_features)
