"""Aligns later events to a run's ids, merges them with its table, and evaluates the run on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.kcore import find_k_core, select_ids
from ns4ar_tf.data.matrices import make_binary_matrix, subtract_pairs
from ns4ar_tf.data.repeated_events import find_repeated_events
from ns4ar_tf.data.splitters.by_date import filter_known_users
from ns4ar_tf.data.table import InteractionTable
from ns4ar_tf.data.vocabulary import Vocabulary
from ns4ar_tf.errors import InputError
from ns4ar_tf.evaluation.metrics import EvaluationSet, compute_mean_metrics
from ns4ar_tf.runs.signals import make_signal
from ns4ar_tf.serving.model import ServingModel

_BASELINES = ("most-popular", "recent-popular", "buy-again")  # those that are quick to fit


@dataclass(frozen=True, eq=False)
class IncrementalData:
    """A run's interactions and later events, in one numbering in which new ids follow the run's.

    Args:
        users: The run's users, and then the new ones.
        items: The run's items, and then the new ones.
        before: The run's interactions.
        added_events: The events that join `before`. Their basket codes follow those of `before`.
        is_new: For each of `added_events`, whether it is from the later file and was not pending.
        pending_events: The events whose user or item still has fewer clicks than `min_count`.
    """

    users: Vocabulary
    items: Vocabulary
    before: Interactions
    added_events: InteractionTable
    is_new: np.ndarray
    pending_events: Dataset | None = None

    @classmethod
    def from_dataset(
        cls,
        users: Vocabulary,
        items: Vocabulary,
        before: Interactions,
        dataset: Dataset,
        pending_events: Dataset | None = None,
        min_count: int = 0,
    ) -> IncrementalData:
        """Adds the events of `dataset` that are neither in `before` nor in `pending_events`.

        Args:
            users: The ids of the user indices of `before`.
            items: The ids of its item indices, and of any further items of the catalogue.
            before: The run's interactions.
            dataset: The later file.
            pending_events: Those of the run. Their basket codes are those of `before`.
            min_count: The number of clicks that a user or item without any in `before` needs.
        """
        if before.has_timestamps and not dataset.has_timestamps and dataset.table.is_click.any():
            raise InputError(
                f"The run has times, and {dataset.name} has none. Name them with --time_column."
            )
        seen_events = _get_visible_events(before.resize((len(users), len(items))))
        all_users, all_items, known_count = users, items, len(seen_events)
        if pending_events:
            all_users, all_items, table = _align_ids(pending_events, all_users, all_items)
            seen_events = seen_events.append(table)
        all_users, all_items, table = _align_ids(dataset, all_users, all_items)
        table = (table if before.has_timestamps else replace(table, timestamps=None)).sort()
        table = table.select_rows(~find_repeated_events(table, seen_events))
        rows = np.arange(known_count, len(seen_events) + len(table))
        if table.baskets is not None and seen_events.baskets is not None:
            basket_count = seen_events.baskets.max(initial=-1) + 1
            table = replace(
                table, baskets=np.where(table.baskets < 0, -1, table.baskets + basket_count)
            )
        table = seen_events.select_rows(slice(known_count, None)).append(table)

        candidates = Dataset(dataset.name, all_users.ids, all_items.ids, table)
        is_added = _find_frequent_events(candidates, before, min_count)
        users, items, added = _align_ids(select_events(candidates, is_added), users, items)
        return cls(
            users,
            items,
            before.resize((len(users), len(items))),
            added,
            rows[is_added] >= len(seen_events),
            select_events(candidates, ~is_added) if min_count else None,
        )

    @cached_property
    def after(self) -> Interactions:
        """`before` with `added_events`."""
        table = _get_visible_events(self.before)
        if self.before.table.partitions is not None:  # two partitions may have the same event
            table = table.sort()
        return replace(self.before, table=table.merge(self.added_events))

    def evaluate_model(
        self, model: ServingModel, cutoffs: Sequence[int], max_users: int
    ) -> dict[str, Any]:
        """The metrics at `cutoffs` of `model` and baselines on the new clicks of `max_users`."""
        clicks = self.added_events.select_rows(self.is_new & self.added_events.is_click)
        clicks = clicks.select_rows(~np.isin(clicks.items, np.flatnonzero(model.removed_item_mask)))
        targets = make_binary_matrix(clicks.users, clicks.items, self.before.shape)
        targets = subtract_pairs(targets, self.before.excluded_items)
        held_out, report = filter_known_users(targets, self.before)
        evaluation_set = EvaluationSet.from_held_out(
            held_out, model.queries, self.before, max_users
        )
        evaluation_set = replace(evaluation_set, removed_item_mask=model.removed_item_mask)
        report["users"] = len(evaluation_set.users)
        if not report["users"]:
            return report
        signals = {name: make_signal(name, model.sampled_history) for name in _BASELINES}
        baselines = {name: signal.fit() for name, signal in signals.items() if signal.applies()}
        model_metrics, *baseline_metrics = (
            compute_mean_metrics(ranks, cutoffs)
            for ranks in evaluation_set.compare_ranks(model.pipeline, baselines)
        )
        report["baselines"] = dict(zip(baselines, baseline_metrics, strict=True))
        return {"test": model_metrics} | report


def select_events(dataset: Dataset, row_mask: np.ndarray) -> Dataset:
    """The rows of `dataset` in `row_mask`, with only the ids that those have."""
    table = dataset.table.select_rows(row_mask)
    user_mask = np.bincount(table.users, minlength=dataset.shape[0]) > 0
    item_mask = np.bincount(table.items, minlength=dataset.shape[1]) > 0
    return select_ids(replace(dataset, table=table), user_mask, item_mask)


def _align_ids(
    dataset: Dataset, users: Vocabulary, items: Vocabulary
) -> tuple[Vocabulary, Vocabulary, InteractionTable]:
    """`users` and `items` extended by the ids of `dataset`, and its table in their numbering."""
    users, user_indices = users.add_ids(dataset.user_ids)
    items, item_indices = items.add_ids(dataset.item_ids)
    table = dataset.table
    table = replace(
        table, users=user_indices[table.users], items=item_indices[table.items], partitions=None
    )
    return users, items, table


def _get_visible_events(data: Interactions) -> InteractionTable:
    table = replace(data.table, partitions=None)
    return table if data.row_mask.all() else table.select_rows(data.row_mask)


def _find_frequent_events(events: Dataset, before: Interactions, min_count: int) -> np.ndarray:
    """Whether each row's user and item have `min_count` clicks in `events`, or any in `before`."""
    if not min_count:
        return np.ones(len(events.table), bool)
    is_click = before.table.is_click  # also of the withheld rows, which passed the filter
    user_mask, item_mask = find_k_core(
        events.make_matrix(),
        min_count,
        exempt_users=np.bincount(before.table.users[is_click], minlength=events.shape[0]) > 0,
        exempt_items=np.bincount(before.table.items[is_click], minlength=events.shape[1]) > 0,
    )
    return user_mask[events.table.users] & item_mask[events.table.items]
