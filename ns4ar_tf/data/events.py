"""The events of one type as a sequence for each user."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ns4ar_tf.data.table import find_group_starts

MIN_UNIX_TIMESTAMP = 1e8  # 1973; a smaller timestamp is a position in a history
MAX_CLOCK_STEP = 20  # mean intervals between events, by which one event can advance the clock


@dataclass(frozen=True, eq=False)
class Events:
    """Each user's events, oldest first, repeats included.

    A user's events with one timestamp, such as a basket, are a timestamp group and have no order.

    Args:
        users: Each event's user index, ascending.
        items: Each event's item index.
        times: Each event's timestamp.
        n_users: The number of users, with or without events.
        weights: Each event's strength, if the log has them.
    """

    users: np.ndarray
    items: np.ndarray
    times: np.ndarray
    n_users: int
    weights: np.ndarray | None = None

    @cached_property
    def starts(self) -> np.ndarray:
        """[users + 1]: the index of each user's first event."""
        return np.append(0, np.cumsum(np.bincount(self.users, minlength=self.n_users)))

    @cached_property
    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """For each event: the count of its user's later events, and its timestamp group's size."""
        group_starts = np.flatnonzero(find_group_starts(self.users, self.times))
        group_sizes = np.diff(group_starts, append=len(self.items))
        later_counts = self.starts[self.users[group_starts] + 1] - group_starts - group_sizes
        return np.repeat(later_counts, group_sizes), np.repeat(group_sizes, group_sizes)

    @property
    def ages(self) -> np.ndarray:
        """How long each event came before its user's latest."""
        return self.times[self.starts[self.users + 1] - 1] - self.times

    def get_ages(self, reference_time: float | None) -> np.ndarray:
        """How long each event came before `reference_time`, or with None its user's latest."""
        return self.ages if reference_time is None else np.maximum(reference_time - self.times, 0)

    @cached_property
    def is_first(self) -> np.ndarray:
        """Whether each event is its user's first on that item."""
        from ns4ar_tf.data.kernels import find_first_pairs

        return find_first_pairs(self.users, self.items, int(self.items.max(initial=0)) + 1)

    @property
    def has_unix_timestamps(self) -> bool:
        """Whether the times are dates, which all users share, and not positions in a history."""
        return are_unix_timestamps(self.times)

    @cached_property
    def current_time(self) -> float:
        """The latest Unix timestamp, except for those of a small group that follows a long gap.

        Each event advances the clock by at most MAX_CLOCK_STEP mean intervals, so one ordinary day
        of events confirms a gap of that many days.
        """
        median, recent = np.quantile(self.times, [0.5, 0.95], method="lower")
        mean_interval = max(recent - median, 86_400) / (0.45 * len(self.times))
        tail = np.sort(self.times[self.times >= recent])
        limits = tail + MAX_CLOCK_STEP * mean_interval * np.arange(len(tail))[::-1]
        return float(tail[tail <= limits.min()].max())

    def select_rows(self, rows: np.ndarray) -> Events:
        """The events for which the mask `rows` is true."""
        weights = None if self.weights is None else self.weights[rows]
        return Events(self.users[rows], self.items[rows], self.times[rows], self.n_users, weights)

    def shuffle_ties(self, rng: np.random.Generator) -> np.ndarray:
        """An order of the events by user and time in which `rng`, and no id, breaks the ties."""
        groups = np.cumsum(find_group_starts(self.users, self.times))
        return np.argsort(groups + rng.random(len(groups), np.float32), kind="stable")


def are_unix_timestamps(timestamps: np.ndarray) -> bool:
    """Whether most `timestamps` are seconds since 1970. A faulty clock may have set a few to 0."""
    return 2 * int(np.count_nonzero(timestamps > MIN_UNIX_TIMESTAMP)) > len(timestamps)
