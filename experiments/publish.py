"""Runs the studies of `published.json`, copies their result files, and fills the docs' tables.

It resumes where it stopped. With --studies=none it just rewrites the docs from `results/`.
"""

import logging
import re
import shutil
from functools import partial
from operator import itemgetter
from pathlib import Path

import pandas as pd
from absl import app, flags

import ns4ar_tf as ns
from experiments import (
    accuracy,
    bench,
    draw_cost,
    ease,
    negatives,
    new_users,
    recommend_users,
    related_items,
    scaling,
    shop_logs,
    time_plot,
    untuned,
)
from experiments.measure import RESULTS_DIRECTORY, format_markdown_table
from ns4ar_tf.persistence import storage
from ns4ar_tf.signals import BASELINES
from ns4ar_tf.study.result_files import SEARCH_FILE
from ns4ar_tf.study.tables import EDGE_COLUMN
from ns4ar_tf.utils.progress import logger

EXPERIMENTS_DIRECTORY = Path(__file__).parent
STUDIES = storage.read_json(EXPERIMENTS_DIRECTORY / "published.json")
RUNS = flags.DEFINE_string("runs", "runs", "The working directory.")
SELECTED_STUDIES = flags.DEFINE_list("studies", list(STUDIES), "The studies to run, or 'none'.")
JOBS = flags.DEFINE_integer("jobs", 2, "The number of parallel runs.")
_PUBLISHED_FILES = ("results.csv", "diagnostics.csv", "settings.json", "tables.md")
_TABLE_PATTERN = re.compile(r"(<!-- results: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def read_study_settings(study):
    """The entries of `study`, over those of the file that its "config" names."""
    settings = dict(study)
    if config := settings.pop("config", None):
        return _merge_settings(storage.read_json(EXPERIMENTS_DIRECTORY / config), settings)
    return settings


def run_study(name, study):
    """A study is a comparison, unless its `command` says otherwise."""
    settings = read_study_settings(study)
    # Comparisons that name the same directory share the runs that they have in common.
    work_directory = Path(RUNS.value) / "published" / settings.pop("directory", name)
    result_path = RESULTS_DIRECTORY / name
    command = settings.pop("command", "compare")
    if command == "compare":
        _run_comparison(work_directory, result_path, **settings)
        return
    functions = {
        "new_users": new_users.evaluate_new_users,
        "ease": ease.evaluate_ease,
        "train": partial(_run_training, work_directory),
    }
    storage.write_json(result_path.with_suffix(".json"), functions[command](**settings))


def _merge_settings(settings, overrides):
    """`settings` with `overrides`, recursively, where None removes an entry.

    The overrides come first, so that a study can choose the order in which a grid is searched.
    """
    merged = {
        name: _merge_settings(settings.get(name, {}), value) if isinstance(value, dict) else value
        for name, value in overrides.items()
    }
    merged |= {name: value for name, value in settings.items() if name not in overrides}
    return {name: value for name, value in merged.items() if value is not None}


def _run_training(work_directory, data, **settings):
    model = ns.Recommender(**settings).fit(data, work_directory, resume=True)
    metrics = {key: value for key, value in model.metrics.items() if key != "history"}
    return metrics | {"config": storage.read_json(work_directory / "config.json")}


def _run_comparison(work_directory, result_path, **settings):
    """Nothing is written to `result_path` unless every run has finished."""
    if failed_count := ns.compare(out=work_directory, jobs=JOBS.value, **settings).attrs["failed"]:
        raise SystemExit(f"{failed_count} runs failed: see {work_directory / 'tables.md'}.")
    result_path.mkdir(parents=True, exist_ok=True)
    for file in (*_PUBLISHED_FILES, *[SEARCH_FILE] * bool(settings.get("grid"))):
        shutil.copy(work_directory / file, result_path / file)


def _format_training_table(names):
    rows = []
    for name in names:
        metrics = storage.read_json(RESULTS_DIRECTORY / f"{name}.json")
        test = metrics["test"]
        unblended = "{recall@20:.4f} / {ndcg@20:.4f}".format(
            **metrics.get("test_without_blend", test)
        )
        cells = [name, f"{test['recall@20']:.4f}", f"{test['ndcg@20']:.4f}", unblended]
        rows.append([*cells, str(metrics["best_epoch"])])
    return format_markdown_table(
        ["Run", "Recall@20", "NDCG@20", "Without the blend", "Best epoch"], rows
    )


def _read_table_cells(name):
    """A comparison's table as text, by row."""
    lines = (RESULTS_DIRECTORY / name / "tables.md").read_text(encoding="utf-8").splitlines()
    rows = [line[2:-2].replace("\\", "").split(" | ") for line in lines if line.startswith("|")]
    header, _, *body = rows
    return pd.DataFrame(body, columns=header).set_index("Sampler")


def _format_comparison_table(name):
    """The trained rows. Their wall time is left out, because the runs shared their cores."""
    cells = _read_table_cells(name).drop(
        index=list(BASELINES.built_in), columns="Seconds", errors="ignore"
    )
    if (cells.get("CPU seconds", pd.Series()) == "").any():  # a stored run lacks it
        cells = cells.drop(columns="CPU seconds")
    cells = cells.loc[:, (cells != "").any()].reset_index()
    return format_markdown_table(list(cells), cells.to_numpy().tolist())


def _format_table_by_study(names, format_cell):
    """A column for each comparison, with `format_cell` of each row of its table."""
    columns = {}
    for name in names:
        first = next(iter(storage.read_json(RESULTS_DIRECTORY / name / "settings.json")))
        data, encoder, _ = first.split(maxsplit=2)
        title = data if encoder == "lightgcn" else f"{data}, {encoder}"
        columns[title] = _read_table_cells(name).apply(format_cell, axis=1)
    cells = pd.concat(columns, axis=1).fillna("").reset_index()
    return format_markdown_table(list(cells), cells.to_numpy().tolist())


def _format_recall_cell(row):
    cell = row["Recall@20"] + " ‡" * bool(row.get(EDGE_COLUMN))
    if row["Flags"]:
        return f"{cell} †"
    if row["p"] and row["p"] != "not tested" and float(row["p"].lstrip("<")) < 0.05:
        return f"{cell} {'▲' if row['Difference'].startswith('+') else '▼'}"
    return cell


def format_table(name):
    cell_formats = {"recall": _format_recall_cell, "cpu-seconds": itemgetter("CPU seconds")}
    kind, _, studies = name.partition(":")
    if kind in cell_formats:
        return _format_table_by_study(studies.split(","), cell_formats[kind])
    if name.startswith("accuracy:"):
        return accuracy.format_table(
            storage.read_json(accuracy.RESULTS_FILE), name.removeprefix("accuracy:")
        )
    if name.startswith("related-items:"):
        results = storage.read_json(related_items.RESULTS_FILE)
        return related_items.format_table(results, name.removeprefix("related-items:"))
    modules = {
        "bench": bench,
        "draw-cost": draw_cost,
        "ease": ease,
        "scaling": scaling,
        "untuned": untuned,
        "new-users": new_users,
        "shop-logs": shop_logs,
        "recommend-users": recommend_users,
    }
    if module := modules.get(name):
        return module.format_table(storage.read_json(RESULTS_DIRECTORY / f"{name}.json"))
    if (RESULTS_DIRECTORY / name).is_dir():
        return _format_comparison_table(name)
    return _format_training_table(name.split(","))


def fill_tables(text):
    """`text` with the table between each pair of markers regenerated."""
    return _TABLE_PATTERN.sub(lambda match: f"{match[1]}{format_table(match[2])}\n{match[3]}", text)


def main(_):
    logger.setLevel(logging.INFO)
    for name in SELECTED_STUDIES.value:
        if name != "none":
            run_study(name, STUDIES[name])
    docs_directory = EXPERIMENTS_DIRECTORY.parent / "docs"
    negatives.plot_recall_by_negatives(docs_directory / "negatives.png")
    timed_studies = [
        name
        for name, study in STUDIES.items()
        if study.get("config") == "sampler-loss.json" and (RESULTS_DIRECTORY / name).is_dir()
    ]
    time_plot.plot_recall_by_cpu_time(docs_directory / "cpu-time.png", timed_studies)
    for page in docs_directory.glob("*.md"):
        storage.write_text(page, fill_tables(page.read_text(encoding="utf-8")))


if __name__ == "__main__":
    app.run(main)
