"""The input of a scorer: known users, new histories, and known users with session events."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import TEST, TRAIN, UNUSED, VALID, InteractionTable, concatenate_tables
from ns4ar_tf.data.vocabulary import UNKNOWN


@dataclass(frozen=True, eq=False)
class QueryBatch:
    """A batch of users, each with a history and, if they were trained on, their index.

    Args:
        history: A row for each query.
        user_indices: Each query's index among the trained users, or UNKNOWN.
        learned_partition: The last partition of the history's table that training saw.
    """

    history: Interactions
    user_indices: np.ndarray
    learned_partition: int = UNUSED

    @classmethod
    def from_interactions(
        cls, training_data: Interactions, history: Interactions | None = None
    ) -> QueryBatch:
        """A query for each user.

        Args:
            training_data: What the model learned from.
            history: A later view of the same table. Items that the model lacks are ignored.
        """
        history = history or training_data
        user_indices = np.arange(history.n_users)
        user_indices[training_data.n_users :] = UNKNOWN
        history = history.resize((history.n_users, training_data.n_items))
        return cls(history, user_indices, training_data.max_partition)

    def __len__(self) -> int:
        return len(self.user_indices)

    def __getitem__(self, positions: np.ndarray) -> QueryBatch:
        """The queries at `positions`. UNKNOWN gives that of an unknown user without a history."""
        user_indices = np.where(positions == UNKNOWN, UNKNOWN, self.user_indices[positions])
        return replace(
            self, history=self.history.select_users(positions), user_indices=user_indices
        )

    @cached_property
    def learned_clicks(self) -> sparse.csr_array:
        """Queries × items: the clicks that training saw."""
        history = self.history
        if history.table.partitions is None or self.learned_partition >= history.max_partition:
            return history.clicks
        return replace(history, max_partition=self.learned_partition).clicks

    @cached_property
    def known(self) -> Interactions:
        """The history with the withheld events. Only for the result of `make_serving_queries`."""
        if self.history.table.partitions is None:
            return self.history
        return replace(self.history, max_partition=TEST)

    def make_serving_queries(self, known: Interactions) -> QueryBatch:
        """A query for each user of `known`, a view of the history's table, on its rows alone.

        The rows get the partitions that have the same role in a test: TRAIN if training saw them,
        VALID if they are only in the histories, and TEST if they only keep items out of the lists.
        """
        table = known.table.select_rows(known.row_mask)
        if table.partitions is not None:
            is_withheld = table.partitions > self.history.max_partition
            partitions = np.add(table.partitions > self.learned_partition, is_withheld, dtype="u1")
            table = replace(table, partitions=partitions if partitions.any() else None)
        history = replace(
            known.resize((known.n_users, self.history.n_items)),
            table=table,
            max_partition=VALID,
        )
        padding = (0, known.n_users - len(self))
        user_indices = np.pad(self.user_indices, padding, constant_values=UNKNOWN)
        return QueryBatch(history, user_indices, TRAIN)

    def add_session_events(self, events: InteractionTable) -> QueryBatch:
        """These serving queries with further `events`, whose users are positions in this batch."""
        events = replace(events, partitions=np.full(len(events), VALID, np.uint8))
        if not self.history.has_timestamps:
            events = replace(events, timestamps=None)
        table = concatenate_tables([self.history.table, events]).sort()
        return replace(self, history=replace(self.history, table=table))
