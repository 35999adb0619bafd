"""Fits every signal and its weight with validation, and refits them on more interactions."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.evaluation.candidates import MAJOR_GAIN, PipelineValidation
from ns4ar_tf.ranking.pipeline import RERANKER, RankingPipeline
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.runs.ensemble import FittedEnsemble
from ns4ar_tf.runs.reranking import RerankerTrainer, refit_features
from ns4ar_tf.runs.signal_weights import (
    average_weights,
    compute_graph_weights,
    fit_retriever,
    make_initial_retriever,
    replace_failed_weights,
    sample_users,
)
from ns4ar_tf.runs.signals import (
    SignalTuner,
    get_trainable_signals,
    get_untrained_signals,
    refit_signals,
)
from ns4ar_tf.runs.time_budget import TimeBudget
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.fold_in import extend_embeddings, fold_in_clicks
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.signals import ALL, BASELINES, EMBEDDINGS, POPULARITY, SIGNALS
from ns4ar_tf.signals.trainable.base import TrainableSignal, TrainedSignal
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.options import TrainingOptions
from ns4ar_tf.utils.progress import Stopwatch, log_stage_start

_MIN_VALIDATION_USERS = 400  # with fewer, a model's gain cannot be told from noise
# Under a time limit: about the least that a Keras training takes, and the share of its timeout
# after which it stops, to validate its last epoch.
_KERAS_START_SECONDS, _CLICKS_PER_SECOND, _TRAINING_SHARE = 5, 300_000, 0.85
_RERANKER_REFIT_SHARE = 0.15  # a refit only counts its features again


@dataclass
class EnsembleTrainer:
    """Trains the models of one run.

    Args:
        config: The run's settings. `fit` resolves those that were left to the data.
        options: The run's checkpoint directory, cache directory and callbacks.
        budget: Decides which stages there is time for.
    """

    config: Config
    options: TrainingOptions
    budget: TimeBudget = field(default_factory=TimeBudget)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    report: dict[str, Any] = field(default_factory=dict)  # entries of metrics.json

    def __post_init__(self) -> None:
        self.reranker_trainer = RerankerTrainer(self.config)

    def fit(self, split: Split, tuner: SignalTuner | None = None) -> FittedEnsemble:
        """Fits the signals on `split.train`, and chooses settings and weights on `split.valid`.

        The untrained signals are cheap, and come first: a trainable one has to add to them.

        Args:
            split: The data.
            tuner: Fits the untrained signals of `split`. By default, a new one does.
        """
        if not self.config.run.blend:
            return self._fit_graph_model_alone(split)
        self.log_stage("Signals and their weights")
        data, tuner = split.train, tuner or SignalTuner(split, self.config, self.budget)
        with self.stopwatch.measure_time("evaluate"):
            scorers, options = tuner.tune_signals(get_untrained_signals(self.config))
            retriever, tried_names = make_initial_retriever(scorers), [*scorers]
            users = sample_users(split.valid, QueryBatch.from_interactions(data))
            users, validation = self.budget.limit_users(users, RankingPipeline(retriever)), None
            if self.config.run.pipeline_stopping and len(users.users) >= _MIN_VALIDATION_USERS:
                retriever = fit_retriever(retriever, users)
                scorers = retriever.get_used_scorers([POPULARITY])
                retriever = replace(retriever, signals=scorers)
                validation = PipelineValidation.from_retriever(retriever, users, data.clicks.nnz)
                self.budget.keep_reservations(scorers)

        trained, accepted_scorers = self._train_signals(split, validation)
        graph_weights = {}
        if EMBEDDINGS in accepted_scorers:
            graph_weights = compute_graph_weights(trained[EMBEDDINGS].scorers, data)
        if accepted_scorers or not validation:
            weights = graph_weights or retriever.weights
            initial = WeightedSumScorer(accepted_scorers | scorers, weights)
            with self.stopwatch.measure_time("evaluate"):
                retriever = fit_retriever(initial, users, [] if validation else [EMBEDDINGS])
                if graph_weights and not validation and len(users.users) >= _MIN_VALIDATION_USERS:
                    k = self.config.training.cutoffs[0]
                    retriever = replace_failed_weights(retriever, graph_weights, users, k)
        self.report["unused_signals"] = [
            name for name in (*trained, *tried_names) if name not in retriever.weights
        ]
        self.budget.keep_reservations(retriever.weights)
        signals = {name: each.scorers[name] for name, each in trained.items()} | scorers
        pipeline = RankingPipeline(replace(retriever, signals=signals))
        states = {name: each.state for name, each in trained.items()}
        return FittedEnsemble(data, pipeline, states, options, graph_weights).drop_unused_signals()

    def fit_reranker(self, ensemble: FittedEnsemble, split: Split) -> FittedEnsemble:
        """`ensemble` with a reranker, if the settings allow one and `split.valid` favours it."""
        if not _should_rerank(self.config, split.train):
            return ensemble
        self.log_stage("Reranker")
        with self.stopwatch.measure_time("train"):
            reranker = self.budget.run_stage(
                RERANKER,
                lambda _: self.reranker_trainer.fit(ensemble, split),
                _RERANKER_REFIT_SHARE,
                min_seconds=_KERAS_START_SECONDS,
            )
        return replace(ensemble, pipeline=replace(ensemble.pipeline, reranker=reranker))

    def add_test_period(
        self, ensemble: FittedEnsemble, split: Split, queries: QueryBatch
    ) -> FittedEnsemble:
        """`ensemble` with weights and a reranker that have also seen the test clicks.

        The best weight of a trend varies between periods, so the mean of two generalizes better.

        Args:
            ensemble: The model that was tested.
            split: Holds the test clicks.
            queries: The users' histories at the test.
        """
        self.log_stage("Weights and reranker, with the test clicks")

        def fit_pipeline(_: float) -> RankingPipeline:
            retriever = ensemble.pipeline.retriever
            has_baseline = BASELINES.built_in.keys() & retriever.weights.keys()
            if split.method == "global_time" and not has_baseline:
                with self.stopwatch.measure_time("evaluate"):
                    users = sample_users(split.test, queries)
                    users = self.budget.limit_users(users, ensemble.pipeline)
                    retriever = average_weights(retriever, users)
            trainer = self.reranker_trainer
            with self.stopwatch.measure_time("train"):
                reranker = trainer.add_test_period(ensemble, retriever, split, queries)
            return RankingPipeline(retriever, reranker)

        pipeline = self.budget.run_stage("second period", fit_pipeline, refit_share=0)
        return replace(ensemble, pipeline=pipeline or ensemble.pipeline)

    def refit(
        self,
        ensemble: FittedEnsemble,
        data: Interactions,
        stage: str,
        label: str,
        epoch_fraction: float | None,
        folded_names: Collection[str] = (),
    ) -> FittedEnsemble:
        """Fits the signals of `ensemble` on `data`, without validation. Its weights are kept.

        Args:
            ensemble: Its users and items are the first of those of `data`.
            data: The interactions to learn from.
            stage: Names the checkpoints.
            label: Names the stage in progress messages.
            epoch_fraction: The share of the validated epochs that a warm start runs. None trains
                from scratch.
            folded_names: Trainable signals that only fold the new clicks in, without training.
        """
        scorers: dict[str, Scorer] = {}
        if ensemble.has_frozen_embeddings:
            scorers[EMBEDDINGS] = extend_embeddings(ensemble.pipeline.retriever.embeddings, data)
        states = {}
        self.budget.start_refit()
        for name, state in ensemble.warm_start_states.items():
            if name in folded_names:
                scorer = ensemble.pipeline.retriever.signals[name]
                scorers[name], states[name] = fold_in_clicks(scorer, ensemble.data, data), state
                continue
            signal = self._make_signal(name, data, scorers, self.budget.get_refit_timeout(name))
            trained = signal.partial_fit(state, epoch_fraction, stage, label)
            scorers, states[name] = scorers | trained.scorers, trained.state
        with self.stopwatch.measure_time("evaluate"):
            scorers |= refit_signals(ensemble.options, data)
            reranker = ensemble.pipeline.reranker and refit_features(
                ensemble.pipeline.reranker, data
            )
        retriever = WeightedSumScorer(scorers, ensemble.pipeline.retriever.weights)
        pipeline = RankingPipeline(retriever, reranker)
        return replace(ensemble, data=data, pipeline=pipeline, warm_start_states=states)

    def remap_features(
        self,
        ensemble: FittedEnsemble,
        data: Interactions,
        previous_features: sparse.csr_array | None,
    ) -> FittedEnsemble:
        """`ensemble`, fitted with `previous_features`, ready to refit with those of `data`."""
        states = {
            name: self._make_signal(name, data, {}).remap_features(state, previous_features)
            for name, state in ensemble.warm_start_states.items()
        }
        return replace(ensemble, warm_start_states=states)

    def get_minor_signals(self) -> list[str]:
        """The names of the trainable signals that added little to the pipeline in `fit`."""
        gains = self.report.get("pipeline_gains", {})
        return [name for name, gain in gains.items() if gain < MAJOR_GAIN]

    def log_stage(self, label: str) -> None:
        """Logs that the stage `label` starts, unless the run is quiet."""
        if not self.options.quiet:
            log_stage_start(label)

    def _fit_graph_model_alone(self, split: Split) -> FittedEnsemble:
        graph = self._train_signals(split, None)[0][EMBEDDINGS]
        retriever = WeightedSumScorer.from_scorers(**graph.scorers)
        has_bias = retriever.compute_bias(split.train.n_items).any()
        weights = {EMBEDDINGS: 1.0, POPULARITY: float(has_bias)}
        pipeline = RankingPipeline(replace(retriever, weights=weights))
        return FittedEnsemble(split.train, pipeline, {EMBEDDINGS: graph.state}, {}, weights)

    def _train_signals(
        self, split: Split, validation: PipelineValidation | None
    ) -> tuple[dict[str, TrainedSignal], dict[str, Scorer]]:
        """Each trainable signal, and the scorers of those that add to the signals before them."""
        data, trained, accepted_scorers = split.train, {}, {}
        scorers: dict[str, Scorer] = {}

        def train_signal(name: str, timeout: float) -> TrainedSignal:
            return self._make_signal(name, data, scorers, timeout).fit(split, validation)

        names = get_trainable_signals(self.config)
        names = [name for name in names if self._make_signal(name, data, {}).applies()]
        for index, name in enumerate(names):
            remaining_stages = len(names) - index + _should_rerank(self.config, data)
            result = self.budget.run_stage(
                name,
                partial(train_signal, name),
                max_share=1 / remaining_stages if self.config.run.blend else 1,
                min_seconds=_KERAS_START_SECONDS + data.clicks.nnz / _CLICKS_PER_SECOND,
                is_required=not self.config.run.blend,
            )
            if result is None:
                continue
            trained[name], scorers = result, scorers | result.scorers
            self.config = self.config.replace_values(result.chosen_settings)
            self.report |= result.report
            if validation:
                gain = validation.compute_gain(scorers[name])
                self.report.setdefault("pipeline_gains", {})[name] = gain
                if gain < validation.min_gain:
                    continue
                validation = validation.add_signal(scorers[name])
            accepted_scorers[name] = scorers[name]
        return trained, accepted_scorers

    def _make_signal(
        self,
        name: str,
        data: Interactions,
        earlier_scorers: dict[str, Scorer],
        timeout: float = math.inf,
    ) -> TrainableSignal:
        options = replace(self.options, stop_time=time.monotonic() + _TRAINING_SHARE * timeout)
        return SIGNALS.load(name)(name, data, self.config, options, self.stopwatch, earlier_scorers)


def _should_rerank(config: Config, data: Interactions) -> bool:
    if config.run.rerank is not None:
        return config.run.rerank
    has_features = data.has_timestamps or data.event_names or data.categories
    return bool(has_features) and config.run.blend and ALL in config.run.signals
