"""Reads the inputs of an update by the run's schemas."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.loading import load_with_schema
from ns4ar_tf.data.removals import Removals
from ns4ar_tf.data.validation import TimeRange
from ns4ar_tf.errors import InputError
from ns4ar_tf.runs.finished import FinishedRun
from ns4ar_tf.runs.updates.removal_lists import read_removal_lists
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.utils.progress import logger


@dataclass(frozen=True, eq=False)
class Changes:
    """The inputs of one update, without any row of a removed user.

    Args:
        events: The later log, if one was given.
        item_table: New or changed rows of the item table.
        user_table: The same for the user table.
        removals: The run's removals after the update.
        removal_counts: The entries "removed" and "restored" of the update's report.
        files: The paths that were read, which no output may overwrite.
    """

    events: Dataset | None
    item_table: AttributeTable | None
    user_table: AttributeTable | None
    removals: Removals
    removal_counts: dict[str, dict[str, int]]
    files: list[Path]


def read_changes(
    run: FinishedRun,
    data: Any,
    tables: Mapping[str, Any],
    id_lists: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> Changes:
    """Reads and checks the inputs of an update of `run`. Any of them may be None.

    Args:
        run: Gives the schemas and the known ids.
        data: The later log.
        tables: The rows of the "item" table and of the "user" table.
        id_lists: As `read_removal_lists` takes them.
        overrides: The `ReadSettings` that differ from the run's.
    """
    if all(source is None for source in (data, *tables.values(), *id_lists.values())):
        raise InputError(
            "There is nothing to update. Give --data, --item_table, --user_table, --remove_items "
            "or --remove_users."
        )
    removals, removal_counts = read_removal_lists(run, id_lists)
    events = None if data is None else read_later_events(run, data, overrides)
    events = events and removals.filter_events(events)
    items, users = (
        _read_table(run, tables[entity], entity, events, overrides, removals)
        for entity in ("item", "user")
    )
    return Changes(
        events,
        items,
        users,
        removals,
        removal_counts,
        [path for source in (events, items, users) if source for path in source.files],
    )


def read_later_events(run: FinishedRun, source: Any, overrides: Mapping[str, Any]) -> Dataset:
    """Reads `source` by the schema of `run`, except for the `ReadSettings` in `overrides`."""
    model, time_range = run.model, get_time_range(run.model)
    known_ids = model.users.ids, model.items.ids
    return load_with_schema(source, run.log_schema, "events", *known_ids, time_range, **overrides)


def get_time_range(model: ServingModel) -> TimeRange | None:
    """The Unix times of the first and the last click of `model`, or None without dates."""
    clicks = model.queries.known.select_sample(model.sampled_users).events
    if clicks is None or not clicks.has_unix_timestamps:
        return None
    return float(np.quantile(clicks.times, 0.001)), clicks.current_time


def _read_table(
    run: FinishedRun,
    source: Any,
    entity: str,
    events: Dataset | None,
    overrides: Mapping[str, Any],
    removals: Removals,
) -> AttributeTable | None:
    """Reads rows of the table of `entity`, and checks their ids against the run's and `events`."""
    if source is None:
        return None
    model = run.model
    if entity == "item":
        stored, known_ids = model.item_table, [*model.items.ids]
    else:
        stored, known_ids = model.user_table.table if model.user_table else None, [*model.users.ids]
    if events:
        known_ids.extend(events.item_ids if entity == "item" else events.user_ids)
    settings = run.log_schema.override_settings(overrides)
    table = AttributeTable.read(source, settings, entity, stored.schema if stored else None)
    if entity == "user":  # first, since a message may quote an id
        table = removals.filter_user_table(table)
        known_ids = [*compress(known_ids, ~removals.find_users(known_ids))]
    logger.info("%s", table.check_join(known_ids, is_update=stored is not None))
    return table
