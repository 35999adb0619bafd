"""Executes the runs of a comparison in parallel, and stores each result as it arrives."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import joblib

from ns4ar_tf.data import Split
from ns4ar_tf.runs.protocol import get_test_training_data
from ns4ar_tf.study import results
from ns4ar_tf.study.plan import Row, compute_key, compute_run_key
from ns4ar_tf.study.results import ExperimentResult
from ns4ar_tf.utils.progress import logger, make_progress_bar

# joblib reports a worker's import of TensorFlow as a memory leak. It restarts the worker safely.
warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning, "joblib")


@dataclass(frozen=True)
class Job:
    """One run: a baseline, or a row with one seed, on one data set."""

    labels: dict[str, Any]  # data, encoder, sampler, seed
    result_path: Path
    execute: Callable[[], ExperimentResult]
    edge_settings: Sequence[str] = ()  # those of its row

    def __str__(self) -> str:
        if self.labels["encoder"] == "none":  # a baseline
            return "{data} {sampler}".format(**self.labels)
        return "{data} {encoder} {sampler} seed {seed}".format(**self.labels)


def make_jobs(split: Split, rows: list[Row], directory: Path, cache_dir: str | None) -> list[Job]:
    """The jobs of one data set: its baselines, then each row with each seed.

    Args:
        split: The data set.
        rows: The configurations to train.
        directory: The directory of the result files.
        cache_dir: The directory of the region cache.
    """
    jobs, first_config = [], rows[0].config
    is_refitted = get_test_training_data(split, first_config) is not split.train
    for name in results.list_baselines(split, first_config):
        labels = {"data": split.name, "encoder": "none", "sampler": name, "seed": 0}
        key = compute_key(split.fingerprint, name, is_refitted, first_config.training.cutoffs)
        execute = partial(results.evaluate_baseline, split, name, first_config)
        jobs.append(Job(labels, directory / f"{key}.npz", execute))
    for seed_index in range(max(row.seed_count for row in rows)):
        seed = first_config.training.seed + seed_index
        for row in (row for row in rows if seed_index < row.seed_count):
            config = row.config.replace_values({"seed": seed})
            labels = {"data": split.name, "encoder": row.encoder, "sampler": row.label}
            key = compute_run_key(split, row, config)
            execute = partial(results.train_and_evaluate, split, config, cache_dir, row.cpu_limit)
            path = directory / f"{key}.npz"
            jobs.append(Job(labels | {"seed": seed}, path, execute, row.edge_settings))
    return jobs


def run_jobs(jobs: list[Job], worker_count: int, log_directory: Path) -> dict[str, str]:
    """Executes the jobs that have no stored result, and returns the error of each that failed.

    Args:
        jobs: All jobs of the comparison.
        worker_count: The number of parallel jobs. Only the calling process writes files.
        log_directory: The root of the TensorBoard logs.
    """
    unique_jobs = {job.result_path: job for job in jobs}.values()
    pending = [job for job in unique_jobs if not results.load_result(job.result_path)]
    outcomes = joblib.Parallel(worker_count, return_as="generator_unordered")(
        joblib.delayed(_execute_job)(index, job.execute) for index, job in enumerate(pending)
    )
    failures = {}
    progress_bar = make_progress_bar(outcomes, "Runs", total=len(pending))
    for finished_count, (index, result) in enumerate(progress_bar, 1):
        job = pending[index]
        if isinstance(result, str):
            failures[str(job)] = status = f"failed: {result}"
        else:
            if history := result.pop("history", None):
                _write_tensorboard_log(log_directory, job, history, result["settings"])
            results.save_result(job.result_path, result)
            metric, value = next(iter(result["valid"].items()))
            status = f"valid {metric} {value:.4f}, {result['seconds']:.0f} s"
        logger.info("[%d/%d] %s: %s", finished_count, len(pending), job, status)
    return failures


def _execute_job(
    index: int, execute: Callable[[], ExperimentResult]
) -> tuple[int, ExperimentResult | str]:
    try:
        return index, execute()
    except Exception as error:  # one failed job must not abort the others
        lines = [line for line in str(error).splitlines() if line.strip()]
        return index, f"{type(error).__name__}: {' '.join(lines)[:400]}"


def _write_tensorboard_log(
    log_directory: Path, job: Job, history: list[dict[str, float]], settings: dict[str, Any]
) -> None:
    from ns4ar_tf.training.state import TrainingState
    from ns4ar_tf.training.tensorboard_logger import TensorBoardLogger

    # Labels are user input. The key keeps the paths unique after sanitizing and truncating.
    *names, seed = (re.sub(r"[^\w=+-]+", "_", str(label))[:60] for label in job.labels.values())
    directory = log_directory.joinpath(*names, f"seed-{seed}-{job.result_path.stem[:6]}")
    callback = TensorBoardLogger(TrainingState(history=history), directory, settings)
    callback.on_train_begin()  # writes every epoch of `history`
    callback.on_train_end()
