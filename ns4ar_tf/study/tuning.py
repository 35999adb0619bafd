"""A resumable Optuna search on the validation set. It never reads the test clicks."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from ns4ar_tf.data import Split, SplitSettings
from ns4ar_tf.errors import InputError
from ns4ar_tf.evaluation.metrics import compute_validation_score
from ns4ar_tf.persistence import migrations, outputs, ownership
from ns4ar_tf.persistence.run_config import (
    load_config,
    make_run_config,
    migrate_config,
    resolve_resumed_config,
)
from ns4ar_tf.persistence.storage import expand_path, write_json, write_text
from ns4ar_tf.runs.inputs import read_split
from ns4ar_tf.settings import Range, Space
from ns4ar_tf.study.search_space import get_search_space, select_tuning_parameters
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.memory import check_available_memory
from ns4ar_tf.training.validation import SCORE_KEY
from ns4ar_tf.utils.progress import logger

_FINISHED_STATES = (TrialState.COMPLETE, TrialState.PRUNED)  # a killed trial does not count
_RANDOM_TRIAL_COUNT = 5


@dataclass(frozen=True)
class HyperparameterSearch:
    split: Split
    base_config: Config
    parameters: Collection[str]  # names of the settings to search
    location: str  # a journal file's path, or a database URL
    cache_dir: str | None = None
    cpu_limit: float | None = None  # for each trial's training

    def load_study(self) -> optuna.Study:
        """The study at `location`. It is created if it does not exist."""
        return optuna.create_study(
            storage=_open_storage(self.location),
            study_name=_make_study_name(self.split, self.base_config),
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=8),
            load_if_exists=True,
        )

    def run_trials(self, trial_count: int, worker_index: int = 0) -> None:
        """Runs trials until the study has `trial_count` finished ones, from any process.

        Args:
            trial_count: The study's budget.
            worker_index: Offsets the seed, so that parallel workers try different values.
        """
        study = self.load_study()
        full_space = get_search_space(self.base_config)
        space = {name: values for name, values in full_space.items() if name in self.parameters}
        while (finished_count := _count_finished_trials(study)) < trial_count:
            # Seeded by trial index, so that a resumed search neither repeats nor skips a trial.
            seed = self.base_config.training.seed + 1000 * worker_index + finished_count
            study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIAL_COUNT,
                seed=seed,
                constant_liar=False,  # a killed trial stays RUNNING, and must not affect others
            )
            uses_defaults = finished_count == 0 and worker_index == 0
            study.optimize(partial(self._run_trial, {} if uses_defaults else space), n_trials=1)

    def _run_trial(self, space: Space, trial: optuna.Trial) -> float:
        from ns4ar_tf.backend import keras
        from ns4ar_tf.study.cpu_time import run_with_timer

        def report_epoch(epoch: int, logs: dict[str, float]) -> None:
            trial.report(logs[SCORE_KEY], epoch)
            if trial.should_prune():
                logger.info("Trial %d: pruned after epoch %d", trial.number, epoch + 1)
                raise optuna.TrialPruned

        settings = {name: _suggest_value(trial, name, values) for name, values in space.items()}
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=report_epoch)]
        try:
            config = self.base_config.replace_values(settings)
            run, _ = run_with_timer(
                self.split, config, self.cache_dir, self.cpu_limit, callbacks, is_trial=True
            )
        except InputError as error:  # such as a non-finite loss; it counts towards the budget
            trial.set_user_attr("error", str(error))
            logger.info("Trial %d: %s", trial.number, error)
            raise optuna.TrialPruned from None
        metrics = run.metrics["valid"]
        trial.set_user_attr("valid", metrics)
        trial.set_user_attr("settings", settings)
        metric, value = next(iter(metrics.items()))
        logger.info("Trial %d: valid %s %.4f with %s", trial.number, metric, value, settings)
        return compute_validation_score(metrics, config.training.cutoffs[0])

    def get_best_config(self) -> tuple[Config, dict[str, Any]]:
        """The configuration of the best trial, and a summary of the search."""
        study = self.load_study()
        if not study.get_trials(states=[TrialState.COMPLETE]):
            raise InputError(f"Every trial failed. {study.trials[-1].user_attrs.get('error', '')}")
        attributes = study.best_trial.user_attrs
        summary = {
            "trials": _count_finished_trials(study),
            "valid": attributes["valid"],
            "best": attributes["settings"],
        }
        return self.base_config.replace_values(attributes["settings"]), summary


def _open_storage(location: str) -> optuna.storages.BaseStorage:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if "://" in location:
        try:
            return optuna.storages.RDBStorage(location)
        except Exception as error:  # each database driver has its own exception types
            raise InputError(f"Cannot open --storage: {str(error).splitlines()[0]}") from None
    Path(location).parent.mkdir(parents=True, exist_ok=True)
    lock = JournalFileOpenLock(location, grace_period=5)
    return JournalStorage(JournalFileBackend(location, lock))


def _make_study_name(split: Split, config: Config) -> str:
    return f"ns4ar-{split.fingerprint}-{config.run.encoder}-{config.run.sampler}"


def _count_finished_trials(study: optuna.Study) -> int:
    return len(study.get_trials(deepcopy=False, states=_FINISHED_STATES))


def _suggest_value(trial: optuna.Trial, name: str, values: Range | list[Any]) -> Any:
    if not isinstance(values, Range):
        return trial.suggest_categorical(name, values)
    if isinstance(values.low, int) and isinstance(values.high, int):
        return trial.suggest_int(name, values.low, values.high, log=values.log)
    return float(f"{trial.suggest_float(name, values.low, values.high, log=values.log):.3g}")


def tune(
    data: Any,
    out: str | Path,
    trials: int = 20,
    *,
    config: str | Path | None = None,
    cache_dir: str | Path | None = None,
    jobs: int = 1,
    storage: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Searches the settings that are not given, and writes the best to `out`/best.json.

    The first trial uses the defaults, so the result is never worse on validation than they are.

    Args:
        data: Any source that `load` accepts.
        out: The output directory. A search that is stored there is resumed.
        trials: The total number of trials, including stored ones.
        config: A JSON file of settings, which the keywords override.
        cache_dir: The directory of the region cache. By default, the user's cache directory.
        jobs: The number of parallel trials, each in its own process.
        storage: An Optuna database URL, for workers on several machines.
        **settings: Any setting of training.
    """
    if trials < 1 or jobs < 1:
        raise InputError("--trials and --jobs should be at least 1.")
    base_config = load_config({"search": False} | settings, config)
    cache_dir = None if cache_dir is None else str(cache_dir)

    with outputs.lock_output_directory(out, ("best.json", "trials.csv"), [config]) as output:
        directory = output.path
        location = _validate_location(storage or str(directory / "trials.log"))
        split, input_files, stored_config = _find_stored_search(data, base_config, location)
        output.protect(input_files)
        parameters = select_tuning_parameters(base_config)
        if stored_config:
            parameters = stored_config["searched"]
            if conflicts := base_config.given.intersection(parameters):
                raise InputError(
                    f"Cannot resume {directory}: {min(conflicts)} was searched, and is given."
                )
            base_config = resolve_resumed_config(base_config, stored_config, directory)
        if not parameters:
            raise InputError("Every setting that could be searched is given. Omit at least one.")
        check_available_memory(split.train, base_config)
        search = HyperparameterSearch(split, base_config, parameters, location, cache_dir)
        study = search.load_study()
        if not stored_config:
            run_config = make_run_config(split, base_config) | {"searched": parameters}
            study.set_user_attr("record", run_config)
        # With a shared database, workers on other machines must use different seeds.
        first_worker = len(study.trials) if storage else 0
        joblib.Parallel(jobs)(
            joblib.delayed(search.run_trials)(trials, first_worker + index) for index in range(jobs)
        )
        best_config, summary = search.get_best_config()
        run_config = make_run_config(split, best_config.resolve_for_data(split.train))
        trial_table = search.load_study().trials_dataframe(("number", "value", "state", "params"))
        with output.commit_files() as staging:
            write_json(staging / "best.json", run_config | {"tuning": summary})
            write_text(staging / "trials.csv", trial_table.to_csv(index=False))
    return summary | {"file": str(directory / "best.json")}


def _validate_location(location: str) -> str:
    """A URL unchanged, or the expanded path of a journal that overwrites no other file."""
    if "://" in location:
        return location
    journal_path = expand_path(location)
    outputs.check_replaceable(journal_path, is_managed=ownership.is_journal_file)
    outputs.check_replaceable(Path(f"{journal_path}.lock"))
    return str(journal_path)


def _find_stored_search(
    data: Any, requested_config: Config, location: str
) -> tuple[Split, tuple[Path, ...], dict[str, Any] | None]:
    """The split of `data`, its input files, and the configuration of its stored search, if any.

    A study is named by its split, so the stored split settings are tried before the defaults.
    """
    stored_configs = {}
    if "://" in location or Path(location).exists():
        for study in optuna.get_all_study_summaries(_open_storage(location), False):
            if study.study_name.startswith("ns4ar-") and "record" in study.user_attrs:
                stored_configs[study.study_name] = migrate_config(
                    study.user_attrs["record"], Path(location)
                )
    unset_names = {
        *SplitSettings.model_fields,
        *migrations.IMPLIED_INPUT_SETTINGS,
    } - requested_config.given
    candidates = {}
    for run_config in stored_configs.values():
        split_settings = {name: run_config[name] for name in unset_names & run_config.keys()}
        config = requested_config.replace_values(split_settings)
        candidates[config.splitting] = config
    candidates.pop(requested_config.splitting, None)
    for config in (*candidates.values(), requested_config):
        split, input_files = read_split(data, config)
        if stored_config := stored_configs.get(_make_study_name(split, requested_config)):
            break
    return split, input_files, stored_config
