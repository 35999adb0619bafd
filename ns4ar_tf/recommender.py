"""The main class: fit, evaluate, update, roll back, recommend, export, save and load."""

import textwrap
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ns4ar_tf.data import ReadSettings
from ns4ar_tf.errors import InputError
from ns4ar_tf.evaluation.metrics import compute_mean_metrics
from ns4ar_tf.persistence import run_config
from ns4ar_tf.persistence.run_directory import RunWriter, read_removals
from ns4ar_tf.persistence.training_directory import TrainingDirectory
from ns4ar_tf.regions.settings import RegionSettings
from ns4ar_tf.runs.finished import FinishedRun
from ns4ar_tf.runs.inputs import Inputs, read_inputs
from ns4ar_tf.runs.updates import versions
from ns4ar_tf.serving.handler import RequestHandler
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.serving.options import (
    RecommendOptions,
    RecommendUsersOptions,
    SimilarOptions,
    expand_options,
    validate_integer,
)
from ns4ar_tf.serving.output import find_inputs, write_table
from ns4ar_tf.settings import describe_settings
from ns4ar_tf.training.cluster import find_cluster
from ns4ar_tf.training.config import Config, get_built_in_settings
from ns4ar_tf.training.memory import check_available_memory
from ns4ar_tf.training.options import TrainingOptions
from ns4ar_tf.training.settings import TrainSettings
from ns4ar_tf.utils.progress import logger

if TYPE_CHECKING:
    import pandas as pd

    from ns4ar_tf.serving.explain import Explanation


class Recommender:
    """Learns from a log of clicks, and recommends. The defaults suit most logs.

    Args:
        config: A JSON file of settings, such as a run's `config.json`. Keywords override it.
        cache_dir: Where regions are cached. By default, the user's cache directory.
        **settings: The keywords below, which are also the flags of `ns4ar train`. `encoder`,
            `sampler`, `loss` and `signals` also take classes, and `item_table` and `user_table`
            a DataFrame.
    """

    def __init__(
        self,
        *,
        config: str | Path | None = None,
        cache_dir: str | Path | None = None,
        **settings: Any,
    ) -> None:
        self._tables = {  # those in memory, which a stored setting cannot name
            name: settings.pop(name)
            for name in ("item_table", "user_table")
            if not isinstance(settings.get(name, ""), str | Path)
        }
        self._config: Config | None = run_config.load_config(settings, config)
        self._config_file = config
        self._cache_dir = None if cache_dir is None else str(cache_dir)
        self._run: FinishedRun | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting by name. Before `fit`, one that the data will decide is None."""
        if self._run is None:
            return self._get_config().to_dict()
        return run_config.get_settings(self._run.config)

    @property
    def metrics(self) -> dict[str, Any]:
        """The run's metrics, as in its `metrics.json`. Empty before `fit`."""
        return self._run.metrics if self._run else {}

    @property
    def serving_model(self) -> ServingModel:
        """The ranking pipeline, with the ids of the users and items."""
        return self._get_run().model

    @property
    def handler(self) -> RequestHandler:
        """What answers `recommend` and `similar_items`, here, in the command and over HTTP."""
        return RequestHandler(self.serving_model, self._get_run().log_schema)

    def fit(
        self,
        data: Any,
        out: str | Path | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
        callbacks: Sequence[Any] = (),
    ) -> Recommender:
        """Trains, tests, and then learns from every click. Returns this recommender.

        Args:
            data: A file, a directory, a data set's name, or anything else that `load` takes.
            out: A directory for checkpoints and the finished run. By default nothing is written.
            resume: Whether to resume the run in `out`.
            overwrite: Whether to replace the run in `out`. It is kept until this one is complete,
                and then for `rollback`. The users and items removed from it stay removed.
            callbacks: Keras callbacks for each training of the graph model.
        """
        requested_config = self._get_config()
        options = TrainingOptions(None, self._cache_dir, callbacks, start_time=time.monotonic())
        cluster = find_cluster(requested_config.training.mirrored)
        if requested_config.run.time_limit and cluster.workers > 1:
            raise InputError("--time_limit needs a single worker: each has a clock of its own.")
        if out is None:
            self._run = self._train(read_inputs(data, requested_config, **self._tables), options)
            return self

        directory = TrainingDirectory(
            out, resume=resume, overwrite=overwrite, is_chief=cluster.is_chief
        )

        def load_resumed_inputs(config_path: Path) -> Inputs:
            stored = run_config.read_run_config(config_path)
            if stored.get("updated"):
                raise InputError(
                    f"Cannot resume {directory.path}: it has been updated since its training."
                )
            config = run_config.resolve_resumed_config(requested_config, stored, directory.path)
            inputs = read_inputs(data, config, **self._tables, removals=removals)
            run_config.check_same_data(inputs.split, stored, directory.path)
            return inputs

        with directory.lock():
            removals = read_removals(directory.path)
            inputs = directory.find_resumable(load_resumed_inputs)
            if directory.is_finished:
                self._run = FinishedRun.read(directory.path)
                return self
            inputs = inputs or read_inputs(
                data, requested_config, **self._tables, removals=removals
            )
            directory.protect([*inputs.files, self._config_file])
            check_available_memory(inputs.split.train, inputs.config)
            # A barrier: every worker has read the directory before the chief changes it.
            cluster.broadcast_from_chief(0)
            stored_config = run_config.make_run_config(inputs.split, inputs.config)
            options = replace(options, directory=directory.start_training(stored_config))
            self._run = self._train(inputs, options).replace_removals(removals)
            if cluster.is_chief:
                self._run = versions.commit_run(self._run, directory, "train")
        return self

    def _train(self, inputs: Inputs, options: TrainingOptions) -> FinishedRun:
        if options.directory is None:  # otherwise `fit` checked this before it wrote anything
            check_available_memory(inputs.split.train, inputs.config)
        logger.info("%s", inputs.description)
        from ns4ar_tf.runs.stages import run_stages

        result = run_stages(inputs.split, inputs.config, options)
        return FinishedRun.from_result(inputs, result).add_cache_dirs([self._cache_dir])

    def evaluate(self, cutoffs: Any = None, *, data: Any = None, **reading: Any) -> dict[str, Any]:
        """The run's metrics by partition, "valid" and "test"; or else its metrics on a later log.

        Args:
            cutoffs: Each K, such as [10, 50]. By default, the run's.
            data: A log of what happened after the run's own. The result then has the metrics under
                "test", the number of "users" behind them, the shares of the clicks that were by
                "new_users" and on "new_items", and "baselines".
            **reading: How to read `data`, where that differs from the run's own log.
        """
        run = self._get_run()
        cutoffs = TrainSettings(
            cutoffs=run.config["cutoffs"] if cutoffs is None else cutoffs
        ).cutoffs
        if data is None:
            if ReadSettings(**reading).model_fields_set:
                raise InputError(f"--{min(reading)} says how to read --data, which is not given.")
            return {
                partition: compute_mean_metrics(ranks, cutoffs)
                for partition, ranks in run.load_ranks().items()
            }
        from ns4ar_tf.runs.updates.changes import read_later_events
        from ns4ar_tf.runs.updates.update import evaluate_run

        return evaluate_run(run, read_later_events(run, data, reading), cutoffs)

    def update(
        self,
        data: Any = None,
        out: str | Path | None = None,
        *,
        overwrite: bool = False,
        item_table: Any = None,
        user_table: Any = None,
        remove_items: Any = None,
        remove_users: Any = None,
        restore_items: Any = None,
        restore_users: Any = None,
        force: bool = False,
        **reading: Any,
    ) -> Recommender:
        """Learns new events, changes the tables, or removes ids. Returns this recommender.

        Without new events nothing is trained, and TensorFlow is not loaded. `metrics["update"]`
        then says what changed, and how the model did on the events before it learned them. Events
        that are far outside the run's history raise `UpdateRejectedError`.

        Args:
            data: The new events, as anything that `load` takes. Those seen before change nothing.
            out: A directory for the updated run. It may be the one that this run is stored in,
                unless the run there was replaced after this one was loaded. By default nothing is
                written, so removed users stay on disk until `save`.
            overwrite: Whether to replace another run in `out`.
            item_table: New or changed rows of the item table: a file or a DataFrame.
            user_table: The same for the user table.
            remove_items: Items that are never listed again: a list, or a file with one id a line.
            remove_users: Users to delete, also from the versions kept in `out`. Later events of
                theirs are ignored, and the cache of regions is cleared.
            restore_items: Removed items to list again.
            restore_users: Removed users whose events are accepted again.
            force: Whether to learn events that are far outside the run's history.
            **reading: How to read `data`, where that differs from the run's own log.
        """
        from ns4ar_tf.runs.updates.changes import read_changes
        from ns4ar_tf.runs.updates.update import update_run

        run = self._get_run()
        id_lists = {"remove_items": remove_items, "remove_users": remove_users}
        id_lists |= {"restore_items": restore_items, "restore_users": restore_users}
        tables = {"item": item_table, "user": user_table}
        changes = read_changes(run, data, tables, id_lists, reading)
        if out is None:
            self._run = update_run(run, changes, self._cache_dir, force=force)
            return self
        with RunWriter(out).lock() as directory:
            run.check_update_target(directory, overwrite)
            directory.protect(changes.files)
            run = update_run(run, changes, self._cache_dir, force=force)
            self._run = versions.commit_run(run, directory)
        return self

    @classmethod
    def rollback(cls, run: str | Path) -> Recommender:
        """Replaces a saved run by its previous version, atomically, and returns that version.

        Removed users and items stay removed. The replaced version is deleted.

        Args:
            run: The run's directory.
        """
        versions.roll_back_run(run)
        return cls.load(run)

    @expand_options(RecommendOptions)
    def recommend(self, options: RecommendOptions) -> pd.DataFrame:
        """Rows of user, rank, item and score. Each user gets min(k, eligible) items.

        `histories`, `candidates`, `allow` and `block` take a list for each user: as a dict by user,
        a list of lists in the order of `users`, or a log (a DataFrame, a `Dataset` or a `Path`).
        The last three also take one list for all users. `max_per` also takes a dict of counts.
        `user_attributes` takes a dict by column, a dict of those by user, a DataFrame or a file.
        """
        return self.handler.recommend(options).to_frame()

    @expand_options(RecommendOptions)
    def stream(self, options: RecommendOptions) -> Iterator[pd.DataFrame]:
        """`recommend` in batches of users, for more rows than fit in memory."""
        return self.handler.recommend(options).iter_frames()

    def write_recommendations(self, out: str | Path, *arguments: Any, **keywords: Any) -> None:
        """Streams the rows of `recommend` to `out`, as `ns4ar recommend --out` does.

        Args:
            out: A .csv or .parquet file or a directory for Parquet parts, each local or on S3;
                or the URL of a table in PostgreSQL or SQLite.
            *arguments: Those of `recommend`.
            **keywords: Those of `recommend`.
        """
        options = RecommendOptions(*arguments, **keywords)
        write_table(lambda: self.handler.recommend(options), out, find_inputs(options))

    @expand_options(SimilarOptions)
    def similar_items(self, options: SimilarOptions) -> pd.DataFrame:
        """Rows of query, rank, item and score: the related items of `items` or of `cart`.

        `allow` and `block` take one list, or a dict with a list for some of `items`.
        """
        return self.handler.find_similar(options).to_frame()

    @expand_options(RecommendUsersOptions)
    def recommend_users(self, options: RecommendUsersOptions) -> pd.DataFrame:
        """Rows of item, rank, user and score: the users most likely to want each of `items`.

        A score estimates the logarithm of the probability that the log's next click is that user's,
        on that item. So scores compare across users and items.
        """
        return self.handler.recommend_users(options).to_frame()

    def explain(self, user: Any, item: Any) -> Explanation:
        """The signals, the clicks, the graph paths and the region behind one item's score.

        Args:
            user: A known user's id.
            item: An item's id.
        """
        from ns4ar_tf.serving.explain import explain_score

        values = {n: v for n, v in self.settings.items() if n in RegionSettings.model_fields}
        return explain_score(
            self.serving_model, self.handler.schema, user, item, RegionSettings(**values)
        )

    def export(self, out: str | Path, *, k: int = 10, overwrite: bool = False) -> None:
        """Writes a SavedModel that returns the lists of `recommend`, and the embeddings.

        Args:
            out: The directory to write.
            k: The length of the lists, where a call does not give one.
            overwrite: Whether to replace an export that is there.
        """
        from ns4ar_tf.serving.export.writer import write_export

        k = validate_integer("k", k, minimum=1)
        write_export(self.serving_model, self.handler.schema, out, k, overwrite)

    def save(self, out: str | Path, *, overwrite: bool = False) -> None:
        """Writes the run, for `load` and for the commands.

        Args:
            out: The run's directory.
            overwrite: Whether to replace a run that is there. That run is kept for `rollback`, and
                its removals also apply to this one.
        """
        run = self._get_run()
        with RunWriter(out).lock() as directory:
            directory.check_overwrite(overwrite)
            self._run = versions.commit_run(run, directory)

    @classmethod
    def load(
        cls, run: str | Path, *, cache_dir: str | Path | None = None, memory_map: bool = True
    ) -> Recommender:
        """Opens a saved run. That needs neither the data nor TensorFlow.

        If the run uses a custom sequence model, its `SequenceSignal` class must be importable. No
        other custom class is needed.

        Args:
            run: The run's directory.
            cache_dir: Where a later `fit` or `update` caches regions.
            memory_map: Whether to map the model's arrays. Pass False, to read them into memory,
                if another program may overwrite the run's files in place, as `cp` does.
        """
        loaded = cls(cache_dir=cache_dir)
        loaded._config, loaded._run = None, FinishedRun.read(run, memory_map=memory_map)
        return loaded

    def _get_config(self) -> Config:
        return self._config or run_config.restore_config(self._get_run().config)

    def _get_run(self) -> FinishedRun:
        if self._run is None:
            raise InputError("This recommender is not trained. Call fit, or Recommender.load.")
        if self._run.mapped_file:  # reading a truncated file's mapping would crash the process
            self._run.mapped_file.check_unmodified()
        return self._run


Recommender.__doc__ = f"{Recommender.__doc__}\n" + textwrap.indent(
    describe_settings(get_built_in_settings()), "    "
)
