"""The protocol of a run: fit and choose on validation, test, then learn from every event."""

import math
import time
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.evaluation.metrics import EvaluationSet, compute_mean_metrics
from ns4ar_tf.ranking.approximate import estimate_index_seconds
from ns4ar_tf.runs.baselines import blend_with_baseline, find_better_baseline, get_baseline_names
from ns4ar_tf.runs.ensemble import FittedEnsemble
from ns4ar_tf.runs.ensemble_trainer import EnsembleTrainer
from ns4ar_tf.runs.protocol import (
    get_serving_data,
    get_test_training_data,
    make_test_queries,
    make_test_set,
)
from ns4ar_tf.runs.signals import SignalTuner, refit_signals
from ns4ar_tf.runs.time_budget import TimeBudget
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.signals import ALL
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.options import TrainingOptions

_BASELINE_TIME_SHARE = 0.2  # of the available time under a limit, for each baseline


@dataclass(frozen=True, eq=False)
class RunResult:
    config: Config  # with the values that were used
    ensemble: FittedEnsemble
    queries: QueryBatch  # of every user, as the final model knows them
    ranks: dict[str, sparse.csr_array]  # of the held-out clicks, by partition
    metrics: dict[str, Any]


def run_stages(
    split: Split, config: Config, options: TrainingOptions, report: bool = True
) -> RunResult:
    """The reported model is chosen on validation alone.

    Args:
        split: The data.
        config: The run's settings.
        options: The run's checkpoint directory, cache directory and callbacks.
        report: Whether to test, to evaluate the baselines and to fit the model that is served.
    """
    data, serving_data = get_test_training_data(split, config), None
    if report and (latest := get_serving_data(split, config)) and latest.row_count > data.row_count:
        serving_data = latest
    budget = TimeBudget(
        config.run.time_limit,
        options.start_time or time.monotonic(),
        refit_count=(data is not split.train) + (serving_data is not None),
        index_seconds=estimate_index_seconds(len(split.item_ids)),
    )
    trainer, tuner = EnsembleTrainer(config, options, budget), SignalTuner(split, config, budget)
    ensemble = trainer.fit(split, tuner)
    config = trainer.config.resolve_for_data(split.train)
    results = _RunMetrics(config.training.cutoffs)
    trainer.log_stage("Validation and baselines")
    with trainer.stopwatch.measure_time("evaluate"):
        baseline_names = get_baseline_names(split, config) if report else []
        baselines, baseline_options = tuner.tune_signals(baseline_names, _BASELINE_TIME_SHARE)
        validation_set = EvaluationSet.from_held_out(
            split.valid,
            QueryBatch.from_interactions(split.train),
            max_users=config.training.valid_users,
        )
        validation_set = budget.limit_users(validation_set, ensemble.pipeline)
        results.evaluate("valid", validation_set, ensemble, baselines)
        if name := results.find_better_baseline(config):
            pipeline = blend_with_baseline(
                ensemble.pipeline, name, baselines, validation_set, config.training.cutoffs[0]
            )
            signal_options = ensemble.options | {name: baseline_options[name]}
            ensemble = replace(ensemble, pipeline=pipeline, options=signal_options)
            ensemble = ensemble.drop_unused_signals()
            results.evaluate("valid", validation_set, ensemble)
    reranked = trainer.fit_reranker(ensemble, split)
    if reranked.pipeline.reranker:
        with trainer.stopwatch.measure_time("evaluate"):
            reranked_results = deepcopy(results)
            reranked_results.evaluate("valid", validation_set, reranked)
        if reranked_results.find_better_baseline(config):
            trainer.reranker_trainer.discard()
        else:
            ensemble, results = reranked, reranked_results
    del reranked

    # Without signals of time the graph model is most of the score, and best trained from scratch.
    is_warm_start = config.run.warm_start and split.is_chronological
    if data is not split.train:
        fraction = _compute_epoch_fraction(ensemble.data, data) if is_warm_start else None
        folded = trainer.get_minor_signals() if is_warm_start and serving_data else []
        ensemble = ensemble.drop_scorers(folded)  # assigned first, which frees the old signals
        label = "Adding the validation clicks"
        ensemble = trainer.refit(ensemble, data, "refit", label, fraction, folded)
    queries = make_test_queries(split, data)
    if report and split.test.nnz:
        trainer.log_stage("Test")
        with trainer.stopwatch.measure_time("evaluate"):
            if data is not split.train:
                baselines = refit_signals(baseline_options, data)
            test_set = budget.limit_users(make_test_set(split, queries, config), ensemble.pipeline)
            results.evaluate("test", test_set, ensemble, baselines)
    del baselines
    tested_weights = ensemble.pipeline.retriever.weights
    is_tested_reranked = ensemble.pipeline.reranker is not None
    if serving_data:
        has_test_clicks = serving_data is split.everything and split.test.nnz
        if has_test_clicks and config.run.blend:
            ensemble = trainer.add_test_period(ensemble, split, queries)
        ensemble = ensemble.drop_scorers()
        fraction = _compute_epoch_fraction(ensemble.data, serving_data) if is_warm_start else None
        label = "Adding the latest clicks"
        ensemble = trainer.refit(ensemble, serving_data, "serve", label, fraction)
        queries = QueryBatch.from_interactions(serving_data)

    left_out = dict(split.removed)
    if count := int(np.count_nonzero(ensemble.data.activity == ensemble.data.n_items)):
        left_out["users who clicked every item"] = count
    is_reranked = {"tested": is_tested_reranked, "saved": ensemble.pipeline.reranker is not None}
    metrics = results.entries | {
        "blend": tested_weights,
        "saved_blend": ensemble.pipeline.retriever.weights,
        "reranker": is_reranked | trainer.reranker_trainer.report,
        "steps": 0,  # of the graph model, if it is not trained
        "seconds": dict.fromkeys(("regions", "train", "evaluate"), 0) | trainer.stopwatch.seconds,
        "skipped_for_time": budget.skipped,
        "split": split.method,
        "cut": split.summary,
        "left_out": left_out,
    }
    return RunResult(config, ensemble, queries, results.ranks, metrics | trainer.report)


def _compute_epoch_fraction(before: Interactions, after: Interactions) -> float:
    """Of the validated epochs, for a warm start: 2√s, if a share s of `after`'s clicks is new."""
    return 2 * math.sqrt(1 - before.click_count / after.click_count)


@dataclass
class _RunMetrics:
    """Collects the metrics of the model and of the baselines, by partition."""

    cutoffs: tuple[int, ...]
    ranks: dict[str, sparse.csr_array] = field(default_factory=dict)
    entries: dict[str, Any] = field(default_factory=dict)  # of metrics.json

    def evaluate(
        self,
        partition: str,
        evaluation_set: EvaluationSet,
        ensemble: FittedEnsemble,
        baselines: dict[str, Scorer] | None = None,
    ) -> None:
        """Replaces the metrics of the model on `partition`, and those of `baselines` if given."""
        pipeline, graph_weights = ensemble.pipeline, ensemble.graph_weights
        is_blended = partition == "test" and graph_weights not in ({}, pipeline.retriever.weights)
        ranks = evaluation_set.compare_ranks(
            pipeline, baselines or {}, [graph_weights] * is_blended
        )
        model_metrics, *others = (compute_mean_metrics(each, self.cutoffs) for each in ranks)
        self.ranks[partition], self.entries[partition] = ranks[0], model_metrics
        self.entries.setdefault("users", {})[partition] = len(evaluation_set.users)
        if is_blended:
            self.entries[f"{partition}_without_blend"] = others.pop()
        if baselines:
            by_name = dict(zip(baselines, others, strict=True))
            self.entries.setdefault("most_popular", {})[partition] = by_name["most-popular"]
            self.entries.setdefault("baselines", {})[partition] = by_name

    def find_better_baseline(self, config: Config) -> str | None:
        """The best baseline, if one validates above the model and `config` allows every signal."""
        if not ("baselines" in self.entries and config.run.blend and ALL in config.run.signals):
            return None
        model_metrics, baselines = self.entries["valid"], self.entries["baselines"]["valid"]
        return find_better_baseline(model_metrics, baselines, self.cutoffs[0])
