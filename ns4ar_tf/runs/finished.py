"""A finished run, in memory and in its directory."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ns4ar_tf.data.removals import Removals
from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.vocabulary import Vocabulary
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import migrations, model_files, run_directory, storage
from ns4ar_tf.persistence.log_schema_migration import restore_log_schema
from ns4ar_tf.persistence.run_config import RunConfig, make_run_config, migrate_config
from ns4ar_tf.persistence.run_directory import (
    CONFIG,
    HELD_OUT,
    METRICS_FORMAT,
    MODEL,
    REMOVALS,
    WEIGHTS,
)
from ns4ar_tf.persistence.schema import UpdateState
from ns4ar_tf.runs.cold_start import add_user_table
from ns4ar_tf.runs.protocol import get_storable_data
from ns4ar_tf.runs.sampling import add_population, describe_sample
from ns4ar_tf.serving.model import ServingModel

if TYPE_CHECKING:
    from ns4ar_tf.runs.inputs import Inputs
    from ns4ar_tf.runs.stages import RunResult


@dataclass(frozen=True, eq=False)
class FinishedRun:
    """A trained model with its configuration and metrics.

    Args:
        config: The content of `config.json`.
        metrics: The content of `metrics.json`.
        model: The ranking pipeline, with the ids and histories.
        load_ranks: Loads the ranks of the held-out clicks, which serving does not need.
        load_update_state: Loads the state that an update starts from, if the run has one.
        stored_versions: By resolved path, the version of each directory when this run, or the one
            that it was updated from, was last read from it or written to it.
        mapped_file: The file that the arrays of `model` may be memory-mapped from.
        removals: The users and items that were removed.
    """

    config: RunConfig
    metrics: dict[str, Any]
    model: ServingModel
    load_ranks: Callable[[], model_files.Ranks]
    load_update_state: Callable[[], UpdateState] | None
    stored_versions: Mapping[Path, run_directory.RunVersion | None] = field(default_factory=dict)
    mapped_file: storage.OpenFile | None = None
    removals: Removals = field(default_factory=Removals)

    @classmethod
    def from_result(cls, inputs: Inputs, result: RunResult) -> Self:
        """Return the run with the `result` of training on `inputs`."""
        split, table, ensemble = inputs.split, inputs.item_table, result.ensemble
        item_count = ensemble.data.n_items
        items = Vocabulary("item", split.item_ids[:item_count], split.integer_items)
        model = ServingModel(
            Vocabulary("user", split.user_ids, split.integer_users),
            items,
            ensemble.pipeline,
            result.queries.make_serving_queries(get_storable_data(split, result.config)),
            table and table.reindex(items.ids),
        )
        model = add_user_table(model, inputs.user_table, result.config.training.cutoffs[0])
        withheld_item_ids = split.item_ids[item_count:].tolist()
        state = UpdateState(
            ensemble.warm_start_states, ensemble.options, withheld_item_ids, inputs.pending_events
        )
        config = make_run_config(split, result.config) | {"log_schema": inputs.log_schema.to_json()}
        metrics = {"format": METRICS_FORMAT} | result.metrics
        if population := inputs.population:
            # A time limit has no room for another pass over the rows.
            model = add_population(
                model, population, None if result.config.run.time_limit else ensemble
            )
            metrics["sample"] = describe_sample(population, split)
        model = model.add_item_index()
        return cls(config, metrics, model, partial(dict, result.ranks), partial(copy, state))

    @classmethod
    def read(cls, run: str | Path, *, memory_map: bool = True) -> Self:
        """Return the run in the directory `run`, with its arrays mapped if `memory_map`."""
        directory = storage.expand_path(run)
        stored = run_directory.open_run(directory)
        config = migrate_config(stored.config, directory / CONFIG)
        config = migrations.add_chosen_settings(config, stored.metrics)
        files = stored.archives
        model = model_files.read_model(files[MODEL], files.get(WEIGHTS), memory_map=memory_map)
        removals = model_files.read_removals(files[REMOVALS]) if REMOVALS in files else Removals()
        return cls(
            config,
            stored.metrics,
            model,
            partial(model_files.read_ranks, files[HELD_OUT], model, config["valid_users"]),
            partial(model_files.read_update_state, files[WEIGHTS]) if WEIGHTS in files else None,
            {directory.resolve(): stored.version},
            files[MODEL] if memory_map else None,
        ).replace_removals(removals)

    @cached_property
    def log_schema(self) -> LogSchema:
        """The schema by which every later input file of this run is parsed."""
        return restore_log_schema(self.config, self.model)

    def replace_removals(self, removals: Removals) -> Self:
        """Return this run with `removals`. It must hold no data of their users when it is used."""
        if not (removals or self.removals):
            return self
        model = replace(self.model, removed_item_ids=removals.item_ids)
        return replace(self, model=model, removals=removals)

    def replace_update_state(self, state: UpdateState) -> Self:
        """Return this run with `state` for its next update to start from."""
        return replace(self, load_update_state=partial(copy, state))

    def add_cache_dirs(self, cache_dirs: Iterable[str | None]) -> Self:
        """Return this run with a record of `cache_dirs`, which a deletion of users clears."""
        paths = {str(storage.expand_path(name).resolve()) for name in cache_dirs if name}
        paths |= {*self.config.get("cache_dirs", [])}
        return replace(self, config=self.config | {"cache_dirs": sorted(paths)}) if paths else self

    def write_files(self, staging: Path) -> None:
        """Write this run's files to `staging`, a directory that is yet to be committed."""
        with run_directory.write_run(staging, self.config, self.metrics) as run_id:
            model_files.write_model(staging / MODEL, self.model, run_id)
            model_files.write_ranks(staging / HELD_OUT, self.load_ranks(), run_id)
            if self.load_update_state:
                model_files.write_update_state(staging / WEIGHTS, self.load_update_state(), run_id)
            if self.removals:
                model_files.write_removals(staging / REMOVALS, self.removals, run_id)

    def get_stored_version(self, directory: Path) -> run_directory.RunVersion | None:
        """Return the entry of `stored_versions` for `directory`, if there is one."""
        return self.stored_versions.get(directory.resolve())

    def check_update_target(self, directory: run_directory.RunWriter, overwrite: bool) -> None:
        """Raise InputError unless an update of this run may be written to the locked `directory`.

        It may replace the run that it came from, but never a successor of that run. Any other run
        needs `overwrite`.
        """
        version = run_directory.get_run_version(directory.path)
        if version is None or not (expected_version := self.get_stored_version(directory.path)):
            directory.check_overwrite(overwrite)
        elif version != expected_version:
            raise InputError(
                f"{directory.path} was replaced after it was loaded, and this update would erase "
                "that change. Load it again and repeat the update."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"mapped_file": None}  # a pickle holds copies of the arrays
