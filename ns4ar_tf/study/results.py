"""Evaluates one run of a comparison, and stores its result."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from ns4ar_tf.data import Split
from ns4ar_tf.errors import InputError
from ns4ar_tf.evaluation.diagnostics import compute_breakdown, compute_shown_auc
from ns4ar_tf.evaluation.metrics import EvaluationSet, compute_user_metrics
from ns4ar_tf.persistence import archives, migrations, storage
from ns4ar_tf.ranking.constraints import CandidateConstraints
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.runs.protocol import get_test_training_data, make_test_queries, make_test_set
from ns4ar_tf.runs.signals import SignalTuner, get_custom_signals, make_signal, refit_signals
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.signals import BASELINES
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.memory import check_available_memory
from ns4ar_tf.training.validation import SCORE_KEY

FORMAT_VERSION = 1
type ExperimentResult = dict[str, Any]


def list_baselines(split: Split, config: Config) -> list[str]:
    """Names of the built-in baselines and the custom signals in `config` that apply to `split`."""
    names = [*BASELINES.built_in, *get_custom_signals(config)]
    return [name for name in names if make_signal(name, split.train).applies()]


def train_and_evaluate(
    split: Split, config: Config, cache_dir: str | None, cpu_limit: float | None
) -> ExperimentResult:
    """Tests the run of `run_with_timer`. The key "history" holds the metrics of each epoch."""
    from ns4ar_tf.study.cpu_time import run_with_timer

    check_available_memory(split.train, config)
    run, cpu_seconds = run_with_timer(split, config, cache_dir, cpu_limit)
    metrics, history = run.metrics, run.metrics["history"]
    result = _evaluate_on_test(split, run.ensemble.pipeline, run.queries, config)
    for name in ("hardness", "valid_clicks"):
        values = [epoch[f"negatives/{name}"] for epoch in history[: metrics["best_epoch"]]]
        result["diagnostics"][name] = float(np.mean(values))
    recall_key = f"valid/recall@{config.training.cutoffs[0]}"
    training_seconds = np.cumsum([epoch["seconds/train"] for epoch in history])
    if len(cpu_seconds) == len(history):  # otherwise they span several trainings
        result["curve_cpu_seconds"] = np.array(cpu_seconds)
    return result | {
        "valid": metrics["valid"],
        "seconds": sum(metrics["seconds"].values()),
        "cpu_seconds": cpu_seconds[-1],
        "best_epoch": metrics["best_epoch"],
        "curve": np.array([epoch[recall_key] for epoch in history]),
        "scores": np.array([epoch[SCORE_KEY] for epoch in history]),
        "curve_seconds": metrics["seconds"]["regions"] + training_seconds,
        "settings": run.config.to_dict(),
        "history": history,
    }


def evaluate_baseline(split: Split, name: str, config: Config) -> ExperimentResult:
    """Tunes the baseline `name` on the validation set of `split`, and tests it as `config` says."""
    start, cpu_start = time.perf_counter(), time.process_time()
    scorers, options = SignalTuner(split, config).tune_signals([name])
    cpu_seconds = time.process_time() - cpu_start
    validation_set = EvaluationSet.from_held_out(
        split.valid, QueryBatch.from_interactions(split.train), None, config.training.valid_users
    )
    pipeline = RankingPipeline.from_scorers(**scorers)
    validation_metrics = validation_set.evaluate(pipeline, config.training.cutoffs)
    if (training_data := get_test_training_data(split, config)) is not split.train:
        pipeline = RankingPipeline.from_scorers(**refit_signals(options, training_data))
    result = _evaluate_on_test(split, pipeline, make_test_queries(split, training_data), config)
    seconds = time.perf_counter() - start
    return result | {"valid": validation_metrics, "seconds": seconds, "cpu_seconds": cpu_seconds}


def _evaluate_on_test(
    split: Split, pipeline: RankingPipeline, queries: QueryBatch, config: Config
) -> ExperimentResult:
    cutoffs, test_set = config.training.cutoffs, make_test_set(split, queries, config)
    user_metrics = compute_user_metrics(test_set.compute_ranks(pipeline), cutoffs)
    constraints = CandidateConstraints.from_excluded_items(test_set.excluded_items)
    top_items, _ = pipeline.rank(test_set.queries, cutoffs[0], constraints)
    diagnostics = compute_breakdown(test_set, top_items, split.train.resize(split.test.shape))
    if (auc := compute_shown_auc(pipeline, queries, split.test, split.test_shown)) is not None:
        diagnostics["shown_auc"] = auc
    return {
        "test": {name: float(values.mean()) for name, values in user_metrics.items()},
        "user_recalls": user_metrics[f"recall@{cutoffs[0]}"].astype(np.float32),
        "diagnostics": diagnostics,
    }


def save_result(path: Path, result: ExperimentResult) -> None:
    archives.write_archive(path, FORMAT_VERSION, result)


def load_result(path: Path) -> ExperimentResult | None:
    """The result at `path`, or None if the file is missing or corrupt, so that the run repeats."""
    try:
        return migrations.migrate_experiment_result(archives.read_archive(path, FORMAT_VERSION)[1])
    except storage.NewerFormatError:
        raise
    except FileNotFoundError, InputError:
        return None
