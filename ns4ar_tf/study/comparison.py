"""Data sets × encoders × samplers × seeds, on identical splits and initial weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import pandas as pd

from ns4ar_tf.data import Split
from ns4ar_tf.errors import InputError, make_unknown_name_error
from ns4ar_tf.persistence import migrations, outputs, storage
from ns4ar_tf.persistence.run_config import (
    check_same_data,
    make_run_config,
    migrate_config,
    read_settings,
    resolve_resumed_config,
)
from ns4ar_tf.runs.inputs import read_split
from ns4ar_tf.study import grid_search
from ns4ar_tf.study.jobs import make_jobs, run_jobs
from ns4ar_tf.study.plan import (
    TEST_SET_SETTINGS,
    PlanSettings,
    Row,
    compute_key,
    compute_run_key,
    make_rows,
)
from ns4ar_tf.study.report import write_report
from ns4ar_tf.study.result_files import SEARCH_FILE, write_result_files, write_search_file
from ns4ar_tf.study.results import FORMAT_VERSION, list_baselines, load_result
from ns4ar_tf.study.search_space import select_comparison_parameters
from ns4ar_tf.study.tables import make_tables
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.memory import check_address_space
from ns4ar_tf.utils.progress import logger, make_progress_bar

_PLAN_FILE = "plan.json"
_OUTPUT_FILES = (
    *(_PLAN_FILE, "settings.json", "results.csv", "diagnostics.csv"),
    *("tables.md", "tables.tex", "report.html", SEARCH_FILE),
)
_BUDGET_KEYS = ("grid", "trials", "cpu_limit")  # stored with each row, beside its settings
# A row that is added to a stored comparison inherits these settings.
_PROTOCOL_SETTINGS = (
    "blend",
    "signals",
    "refit",
    "warm_start",
    "rerank",
    *TEST_SET_SETTINGS,
    *migrations.IMPLIED_INPUT_SETTINGS,
)

type Splits = dict[str, Split]  # by the data set's name
type Rows = dict[str, list[Row]]  # by the data set's name


def compare(
    data: Any = None,
    out: str | Path = "comparison",
    *,
    config: str | Path | None = None,
    cache_dir: str | Path | None = None,
    jobs: int = 1,
    **settings: Any,
) -> pd.DataFrame:
    """Executes the runs that `out` lacks, writes its tables and report, and returns results.csv.

    Args:
        data: One source that `load` accepts, or a list of them.
        out: The output directory.
        config: A JSON file of the plan and settings, which the keywords override.
        cache_dir: The directory of the region cache. By default each run builds its regions, so
            that its time includes them.
        jobs: The number of parallel runs, on the active joblib back end.
        **settings: `samplers`, `encoders`, `seeds`, `trials`, `grid`, `cpu_limit`, `sweep`,
            `variants`, `reference`, and any setting of training.

    Returns:
        A row for each run. `attrs["failed"]` counts the runs that failed.
    """
    file_settings = read_settings(config) if config else {}
    settings = file_settings | settings | ({} if data is None else {"data": data})
    if not jobs:
        raise InputError("--jobs should be at least 1, or -1 for every core.")
    if "data" not in settings:
        raise InputError("--data is required: one or more data sets, separated by commas.")
    plan_names = PlanSettings.model_fields.keys() & settings.keys()
    plan = PlanSettings(**{name: settings.pop(name) for name in plan_names})
    cache_dir = None if cache_dir is None else str(cache_dir)

    with outputs.lock_output_directory(out, _OUTPUT_FILES, [config]) as output:
        directory = output.path
        protocol = _read_protocol(directory)
        rows = make_rows(plan, settings, protocol)
        if protocol and protocol["test_users"] != rows[0].config.run.test_users:
            raise InputError(
                f"{directory} has other --test_users: all rows must use the same test set."
            )
        if rows[0].config.run.serve:
            raise InputError("--serve trains on the test clicks, so nothing could be compared.")
        splits = _read_splits(plan.data, rows[0].config, output)
        _validate_reference(plan.reference, rows, splits)
        check_address_space()
        for name in ("runs", "tuning", "tensorboard"):
            outputs.check_directory(directory / name)
        rows_by_data = _register_rows(output, splits, rows, plan)
        if plan.trials:
            rows_by_data = _tune_rows(
                splits, rows_by_data, plan.trials, directory / "tuning", cache_dir, jobs
            )
        all_jobs = [
            job
            for name, split in splits.items()
            for job in make_jobs(split, rows_by_data[name], directory / "runs", cache_dir)
        ]
        failures = run_jobs(all_jobs, jobs, directory / "tensorboard")
        results = [
            job.labels | result | {"edge_settings": job.edge_settings}
            for job in all_jobs
            if (result := load_result(job.result_path))
        ]
        tables = make_tables(results, plan.reference)
        with output.commit_files() as staging:
            results_frame = write_result_files(staging, results, tables, failures)
            if plan.grid:
                write_search_file(staging, rows_by_data)
            write_report(staging / "report.html", tables, failures, splits)
    results_frame.attrs["failed"] = len(failures)
    return results_frame


def _read_splits(sources: list[Any], config: Config, output: outputs.OutputDirectory) -> Splits:
    splits = {}
    for source in sources:
        split, input_files = read_split(source, config)
        output.protect(input_files)
        if split.name in splits:
            raise InputError(f"Two data sets are named {split.name}. Rename one.")
        if not split.test.nnz:
            raise InputError(f"{split.name} has no test clicks to compare on. Add a test file.")
        splits[split.name] = split
    return splits


def _validate_reference(reference: str | None, rows: list[Row], splits: Splits) -> None:
    labels = {row.label for row in rows}
    for split in splits.values():
        labels.update(list_baselines(split, rows[0].config))
    if reference is not None and reference not in labels:
        raise make_unknown_name_error("reference row", reference, labels)


def _read_plan(directory: Path) -> dict[str, Any]:
    path = directory / _PLAN_FILE
    if not path.exists():
        return {"format": FORMAT_VERSION, "rows": {}}
    stored_plan = storage.read_json(path)
    storage.check_version(path, stored_plan.get("format"), FORMAT_VERSION)
    return stored_plan


def _read_protocol(directory: Path) -> dict[str, Any]:
    """The `_PROTOCOL_SETTINGS` of the first stored row; empty for a new comparison."""
    for stored_config in _read_plan(directory)["rows"].values():
        run_config = migrate_config(stored_config, directory / _PLAN_FILE)
        return {name: run_config[name] for name in _PROTOCOL_SETTINGS if name in run_config}
    return {}


def _register_rows(
    output: outputs.OutputDirectory, splits: Splits, rows: list[Row], plan: PlanSettings
) -> Rows:
    """Adds the new `rows` to plan.json. Raises InputError if a stored row's settings differ."""
    directory = output.path
    stored_plan = _read_plan(directory)
    rows_by_data: Rows = {name: [] for name in splits}
    for name, split in splits.items():
        for row in rows:
            budget = _make_budget(split, row, plan)
            new_config = make_run_config(split, row.config) | budget
            row_key = f"{name} {row.encoder} {row.label}"
            stored_config = stored_plan["rows"].setdefault(row_key, new_config)
            if "grid" in stored_config and plan.grid:  # any grid can reuse the stored trials
                stored_config |= {key: budget[key] for key in ("grid", "searched")}
            if stored_config.get("searched") == []:
                advice = "Add one to --grid." if plan.grid else "Omit --learning_rate or --trials."
                raise InputError(
                    f"{row.label} has no setting left to search, so --trials would not tune every "
                    f"row equally. {advice}"
                )
            run_config = migrate_config(stored_config, directory / _PLAN_FILE)
            for key in _BUDGET_KEYS:
                if (old := run_config.pop(key, None)) != (new := new_config.get(key)):
                    raise InputError(
                        f"Cannot resume {directory}: {key} was {old} and is now {new}."
                    )
            config = resolve_resumed_config(row.config, run_config, directory)
            check_same_data(split, run_config, directory)
            config = replace(config, given=row.config.given)
            rows_by_data[name].append(replace(row, config=config, stored_config=stored_config))
    with output.commit_files() as staging:
        storage.write_json(staging / _PLAN_FILE, stored_plan)
    return rows_by_data


def _make_budget(split: Split, row: Row, plan: PlanSettings) -> dict[str, Any]:
    """The entries of plan.json that describe the search and the time limit of `row`."""
    budget: dict[str, Any] = {"cpu_limit": plan.cpu_limit} if plan.cpu_limit else {}
    if plan.grid:  # its trials do not depend on their number, so that may change
        axes = grid_search.make_axes(plan.grid, row.config.resolve_for_data(split.train))
        return budget | {"grid": axes, "searched": list(axes)}
    if plan.trials:
        budget["searched"] = select_comparison_parameters(row.config)
    return budget | {"trials": plan.trials}


def _tune_rows(
    splits: Splits,
    rows_by_data: Rows,
    trials: int,
    directory: Path,
    cache_dir: str | None,
    worker_count: int,
) -> Rows:
    cells = [(name, row) for name, rows in rows_by_data.items() for row in rows]
    tuned_rows = joblib.Parallel(worker_count, return_as="generator")(
        joblib.delayed(_search_grid if row.axes else _tune_row)(
            splits[name], row, trials, directory, cache_dir
        )
        for name, row in cells
    )
    tuned_by_data: Rows = {name: [] for name in splits}
    progress_bar = make_progress_bar(tuned_rows, "Tuning", total=len(cells))
    for (name, _), row in zip(cells, progress_bar, strict=True):
        logger.info("Tuned %s %s %s", name, row.encoder, row.label)
        tuned_by_data[name].append(row)
    return tuned_by_data


def _search_grid(
    split: Split, row: Row, trial_count: int, directory: Path, cache_dir: str | None
) -> Row:
    trials = grid_search.search_row(split, row, trial_count, directory, cache_dir)
    config = row.config.replace_values(grid_search.get_best_trial(trials).point)
    edge_settings = grid_search.find_edge_settings(trials, config)
    return replace(row, config=config, trials=trials, edge_settings=edge_settings)


def _tune_row(split: Split, row: Row, trials: int, directory: Path, cache_dir: str | None) -> Row:
    from ns4ar_tf.study.tuning import HyperparameterSearch

    key = compute_run_key(split, row, row.config)
    parameters = (row.stored_config or {}).get("searched", [])
    if parameters:  # two rows with equal settings may search different parameters
        key = compute_key(key, parameters)
    journal_path = str(directory / f"{key}.log")
    search = HyperparameterSearch(
        split, row.config, parameters, journal_path, cache_dir, row.cpu_limit
    )
    if not parameters:
        names = migrations.get_searched_settings(t.params for t in search.load_study().trials)
        search = replace(search, parameters=names or select_comparison_parameters(row.config))
    search.run_trials(trials)
    try:
        return replace(row, config=search.get_best_config()[0])
    except InputError:  # every trial failed; the row's runs will report the error
        return row
