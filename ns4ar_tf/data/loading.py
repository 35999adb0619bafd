"""Entry points for reading a training log, and a later file by that log's schema."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ns4ar_tf.data import validation
from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.names import normalize_name
from ns4ar_tf.data.schema import ID_ROLES, LogSchema, get_time_unit
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.data.simulator import simulate
from ns4ar_tf.data.table import CLICK, IMPRESSION
from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.progress import logger

TABLE_SETTINGS = {"title_column", "item_table_id_column", "user_table_id_column", "encoding"}


def load(
    source: Any, *, warn: bool = True, require_clicks: bool = True, **read_settings: Any
) -> Dataset:
    """Reads a log of events, and infers its `schema`.

    Args:
        source: A file, a directory or a glob, local or on S3; a PostgreSQL or SQLite URL; a data
            set's name, "simulated", a DataFrame, a SciPy matrix of users × items, a bipartite
            NetworkX graph, or a `Dataset`.
        warn: Whether to log what was dropped or assumed. `Dataset.describe` says it either way.
        require_clicks: Whether to refuse a log without a click.
        **read_settings: The fields of `ReadSettings`.
    """
    settings = ReadSettings(**read_settings)
    if isinstance(source, Dataset) and source.schema:
        _warn_of_ignored_settings(source, settings, source.schema.settings)
        return source
    dataset = _read_dataset(source, ReadContext.for_training(settings))
    table = dataset.table
    if require_clicks and not table.is_click.any():
        notes = "".join(f"; {note}" for report in dataset.reports for note in report.notes)
        flags = "--label_column, --click_events and --min_rating"
        raise InputError(f"{dataset.name} has no clicks{notes}. If it should, check {flags}.")
    ids = dataset.user_ids, dataset.item_ids
    if dataset.schema:
        schema = dataset.schema.add_value_formats(*ids, table.timestamps)
    else:
        if not dataset.reports or not dataset.reports[0].columns:  # no reader was involved
            _warn_of_ignored_settings(dataset, settings, ReadSettings())
        has_impressions = bool((table.event_types == IMPRESSION).any())
        schema = LogSchema.from_run(settings, *ids, table.timestamps, has_impressions)
    if warn:
        _log_warnings(dataset)
    return replace(dataset, schema=replace(schema, event_names=tuple(dataset.event_names)))


def load_with_schema(
    source: Any,
    schema: LogSchema,
    kind: Literal["events", "histories", "pairs"],
    known_user_ids: Iterable[str] = (),
    known_item_ids: Iterable[str] = (),
    time_range: validation.TimeRange | None = None,
    **overrides: Any,
) -> Dataset:
    """Reads a later file of a run by its `schema`, and logs what was dropped. It may have no rows.

    The result has the schema's `event_names` and their numbering, and ids of its own.

    Args:
        source: Anything that `load` takes.
        schema: The schema of the run's training log.
        kind: "events" need every column that the run uses, "histories" only a user and an item,
            and of "pairs" nothing else is read.
        known_user_ids: The run's user ids, as text.
        known_item_ids: The run's item ids, as text.
        time_range: The first and last timestamp of the run's events, if it has any.
        **overrides: The fields of `ReadSettings` in which `source` differs from the training log.
    """
    known_ids = {"user": set(known_user_ids), "item": set(known_item_ids)}
    flags = ReadSettings(**overrides)
    context = ReadContext.from_schema(schema, kind, flags)
    context = replace(context, known_ids=known_ids, time_range=time_range)
    dataset = _read_dataset(source, context)
    _check_ids(dataset, schema, known_ids, flags)
    if kind == "events":
        _check_timestamps(dataset, schema, context)
    if dataset is not source:
        _log_warnings(dataset)
    table = dataset.table
    if not len(table):
        table = replace(table, timestamps=np.zeros(0) if schema.time_unit else None)
    table = replace(table, event_types=_renumber_event_types(dataset, schema, kind == "pairs"))
    return replace(dataset, table=table, event_names=schema.event_names, schema=schema)


def _read_dataset(source: Any, context: ReadContext) -> Dataset:
    if isinstance(source, Dataset):
        return source
    if isinstance(source, str) and source == "simulated":
        return simulate()
    import pyarrow

    from ns4ar_tf.data.readers.sources import read_source  # pandas is slow to import

    dataset = read_source(source, context)
    pyarrow.default_memory_pool().release_unused()  # the buffers of the parsed text
    return dataset


def _log_warnings(dataset: Dataset) -> None:
    for report in dataset.reports:
        for message in report.get_warnings():
            logger.warning("%s: %s", report.source, message)


def _warn_of_ignored_settings(dataset: Dataset, given: ReadSettings, applied: ReadSettings) -> None:
    for name, value in given.model_dump(exclude_defaults=True, exclude=TABLE_SETTINGS).items():
        if value != getattr(applied, name):
            logger.warning("--%s has no effect on %s, which is already loaded.", name, dataset.name)


def _check_ids(
    dataset: Dataset, schema: LogSchema, known_ids: dict[str, set[str]], flags: ReadSettings
) -> None:
    ids = {"user": set(dataset.user_ids), "item": set(dataset.item_ids)}
    if not (flags.user_column and flags.item_column):
        validation.check_swapped_columns(dataset.name, *ids.values(), *known_ids.values())
    for role in ID_ROLES:
        source, width = f"The {role} column of {dataset.name}", schema.id_widths.get(role)
        validation.check_leading_zeros(source, ids[role], "the run", known_ids[role], width)
    # Users may all be new, as in histories; items under another column name may be other codes.
    name, expected = (s and s.roles.get("item") for s in (dataset.schema, schema))
    is_renamed = name and expected and normalize_name(name) != normalize_name(expected)
    are_unknown = known_ids["item"] and known_ids["item"].isdisjoint(ids["item"])
    has_many_ids = len(ids["item"]) >= validation.MIN_IDS_FOR_OVERLAP_CHECK
    if is_renamed and are_unknown and has_many_ids and not flags.item_column:
        raise InputError(
            f"{dataset.name} lacks the run's item column {expected!r}, and the run knows no id "
            f"in {name!r}. Add that column, or pass --item_column={name!r} if all items are new."
        )


def _check_timestamps(dataset: Dataset, schema: LogSchema, context: ReadContext) -> None:
    timestamps = dataset.table.timestamps
    unit = get_time_unit(timestamps)
    if timestamps is None and len(dataset.table) and "time" in context.required_roles:
        raise InputError(f"{dataset.name} has no time column, and the run's log had one.")
    if timestamps is None or not (unit and schema.time_unit):
        return
    if unit != schema.time_unit:
        names = {"unix_seconds": "dates", "ordinal": "numbers that are no dates"}
        raise InputError(
            f"The times of {dataset.name} are {names[unit]}, and those of the run are "
            f"{names[schema.time_unit]}. Write them as in the training log."
        )
    if unit == "unix_seconds" and context.time_range:
        known_users = context.known_ids["user"]
        validation.check_update_gap(dataset.name, timestamps, context.time_range, known_users)


def _renumber_event_types(dataset: Dataset, schema: LogSchema, ignore_types: bool) -> np.ndarray:
    if ignore_types:
        return np.full_like(dataset.table.event_types, CLICK)
    try:
        event_types = [CLICK, IMPRESSION, *map(schema.get_event_type, dataset.event_names)]
    except InputError as error:
        raise InputError(
            f"{dataset.name}: {error} Remove those rows, add the label to --click_events or "
            "--impression_events, or train a new run."
        ) from None
    return np.array(event_types, np.uint8)[dataset.table.event_types]
