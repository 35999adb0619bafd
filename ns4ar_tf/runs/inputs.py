"""Reads and splits what a run is trained on."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ns4ar_tf.data import Dataset, Split, load
from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.attributes.encoding import EncodedTable
from ns4ar_tf.data.kcore import find_k_core
from ns4ar_tf.data.removals import Removals
from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.splitters.dispatch import filter_dataset, split_filtered
from ns4ar_tf.errors import InputError
from ns4ar_tf.runs.protocol import get_storable_data
from ns4ar_tf.runs.sampling import Population, draw_users, select_sample
from ns4ar_tf.runs.updates.incremental import select_events
from ns4ar_tf.training.config import Config
from ns4ar_tf.utils.progress import logger

_TABLE_FLAGS = {"item": ("item_table_id_column", "title_column"), "user": ("user_table_id_column",)}


@dataclass(frozen=True, eq=False)
class Inputs:
    """The result of `read_inputs`.

    Args:
        config: The settings that the log was read and split with.
        split: The log or the sample of its users, with the features of the two tables.
        population: The whole log, if `split` is a sample.
        log_schema: What the run's later files are read by.
        item_table: The item table, if the run has one.
        user_table: The user table, if the run has one.
        pending_events: The events that `min_count` removed, if it is set.
        files: The paths that were read, which no output may overwrite.
        description: What was read, as text for the user.
    """

    config: Config
    split: Split
    population: Population | None
    log_schema: LogSchema
    item_table: AttributeTable | None
    user_table: EncodedTable | None
    pending_events: Dataset | None
    files: tuple[Path, ...]
    description: str


def read_split(source: Any, config: Config) -> tuple[Split, tuple[Path, ...]]:
    """The split of all users and the files of `read_inputs`, with a warning of what was dropped."""
    if config.run.train_users:
        raise InputError("--train_users applies only to train. A study uses every user.")
    inputs = read_inputs(source, config.replace_values({"train_users": 0}), warn=True)
    return inputs.split, inputs.files


def read_inputs(
    source: Any,
    config: Config,
    item_table: Any = None,
    user_table: Any = None,
    warn: bool = False,
    removals: Removals | None = None,
) -> Inputs:
    """Reads a log and its attribute tables, and splits the log.

    Args:
        source: Anything that `load` takes.
        config: The settings for reading and splitting.
        item_table: A table in place of the file that `config` names.
        user_table: The same for the user table.
        warn: Whether to log what was dropped, for a caller that does not show the description.
        removals: Their users are left out of the log and the user table.
    """
    warn = warn or not logger.isEnabledFor(logging.INFO)  # then the description is not shown
    dataset = load(source, warn=warn, **config.reading.model_dump(exclude_defaults=True))
    lines, files = [dataset.describe()], list(dataset.files)
    removals = removals or Removals()
    dataset = removals.filter_events(dataset)
    if removals.user_count:
        lines.append(f"Users removed from this run are left out: {removals.user_count:,}.")

    def read_table(given: Any, entity: str, log_ids: np.ndarray) -> AttributeTable | None:
        if (source := getattr(config.run, f"{entity}_table") if given is None else given) is None:
            for name in _TABLE_FLAGS[entity]:
                if getattr(config.reading, name):
                    raise InputError(f"--{name} has no effect without --{entity}_table.")
            return None
        table = AttributeTable.read(source, config.reading, entity)
        table = removals.filter_user_table(table) if entity == "user" else table
        lines.append(table.check_join(log_ids))
        files.extend(table.files)
        return table

    items = read_table(item_table, "item", dataset.item_ids)
    users = read_table(user_table, "user", dataset.user_ids)
    encoded_users = EncodedTable.from_table(users) if users else None
    result, population = _split_dataset(dataset, config, items.ids if items else None)
    if population:
        lines.append(
            f"Training on a sample of {len(result.user_ids):,} users; --train_users sets its size."
        )
    if items or users:
        item_rows = items.reindex(result.item_ids) if items else None
        result = result.add_features(
            item_rows.compute_features() if item_rows else None,
            encoded_users.get_features(result.user_ids) if encoded_users else None,
            item_rows.get_category_codes() if item_rows else {},
        )
    return Inputs(
        config=config,
        split=result,
        population=population,
        log_schema=dataset.schema,
        item_table=items,
        user_table=encoded_users,
        pending_events=_find_pending_events(dataset, result, config),
        files=tuple(files),
        description="\n".join(lines),
    )


def _split_dataset(
    dataset: Dataset, config: Config, catalogue: np.ndarray | None
) -> tuple[Split, Population | None]:
    dataset, removed = filter_dataset(dataset, config.splitting)
    if (users := draw_users(dataset, config)) is None:
        return split_filtered(dataset, config.splitting, catalogue, removed), None
    try:
        split = split_filtered(select_sample(dataset, users), config.splitting, catalogue, removed)
    except InputError as error:
        advice = f"This is a sample of {len(users):,} users, whose size --train_users sets."
        raise InputError(f"{error} {advice}") from None
    population = Population.from_dataset(dataset, users, split, config)
    return split.mark_as_sample(population.user_ids, population.table), population


def _find_pending_events(dataset: Dataset, result: Split, config: Config) -> Dataset | None:
    """The rows of `dataset` that `min_count` kept out of `result`, and that the run may store."""
    if not (min_count := config.splitting.min_count):
        return None
    user_mask, item_mask = find_k_core(dataset.make_matrix(), min_count)
    table, storable = dataset.table, get_storable_data(result, config)
    is_pending = ~(user_mask[table.users] & item_mask[table.items])
    if table.partitions is not None:
        is_pending &= table.partitions <= storable.max_partition
    if not storable.has_timestamps:
        table = replace(table, timestamps=None)
    elif table.timestamps is not None:  # a directory's valid or test file may lack them
        is_pending &= ~(table.is_click & np.isnan(table.timestamps))
    return select_events(replace(dataset, table=replace(table, partitions=None)), is_pending)
