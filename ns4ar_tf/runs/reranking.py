"""Fits the neural reranker, and lets held-out data choose between it and the weighted sum."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.splitters.by_date import make_earlier_windows
from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.evaluation.candidates import evaluate_candidate_scores
from ns4ar_tf.evaluation.metrics import EvaluationSet
from ns4ar_tf.ranking.examples import RankingExamples, collect_examples
from ns4ar_tf.ranking.features import fit_features
from ns4ar_tf.ranking.reranker import NeuralReranker
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.runs.ensemble import FittedEnsemble
from ns4ar_tf.runs.signals import refit_signals
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.signals import POPULARITY
from ns4ar_tf.signals.time_scales import Timeline
from ns4ar_tf.training.config import Config

_MAX_USERS, _MAX_USERS_PER_WINDOW = 12_000, 4000  # without and with a split at dates
# Fewer users cannot both train a network and tell whether it helps. Earlier windows add examples.
_MIN_USERS, _MIN_USERS_PER_WINDOW = 500, 200
_HOLD_OUT_STRIDE = 4


@dataclass
class RerankerTrainer:
    """Keeps the examples of each period for the next.

    Args:
        config: The run's settings.
    """

    config: Config
    report: dict[str, Any] = field(default_factory=dict)  # the entry "reranker" of metrics.json
    _examples: RankingExamples | None = None
    _reranker: NeuralReranker | None = None

    def fit(self, ensemble: FittedEnsemble, split: Split) -> NeuralReranker | None:
        """A reranker for `ensemble`, if one beats its weighted sum on clicks of `split.valid`.

        A network can memorise which items trend in one period, and held-out users of that period
        would not show it. So after a split at dates it is trained on earlier windows.
        """
        data, retriever = split.train, ensemble.pipeline.retriever
        queries, max_users = QueryBatch.from_interactions(data), _get_max_users(split)
        validation_set = EvaluationSet.from_held_out(split.valid, queries, max_users=max_users)
        min_users = _MIN_USERS_PER_WINDOW if split.method == "global_time" else _MIN_USERS
        if len(validation_set.users) < min_users:
            return None
        time_scale = None
        if data.has_timestamps:
            time_scale = self.config.splitting.horizon_seconds or Timeline(data).recent_span
        features = fit_features(data, time_scale)
        names = [*retriever.get_used_scorers([POPULARITY])]
        reranker = NeuralReranker(features, [*names, *features], len(names), time_scale)
        held_out = _collect_examples(retriever, reranker, validation_set)
        if len(held_out) < min_users:
            return None
        if split.method == "global_time":
            training = RankingExamples.concatenate(
                [*self._collect_earlier_examples(ensemble, reranker)]
            )
        else:
            is_held_out = np.arange(len(held_out)) % _HOLD_OUT_STRIDE == 0
            training, held_out = held_out[~is_held_out], held_out[is_held_out]
        if not len(training):
            return None
        reranker, weights = (
            reranker.fit_standardization(training),
            _get_input_weights(retriever, reranker),
        )
        reranker = self._train_network(reranker, weights, training, split, held_out)
        is_better = self._compare_with_blend("valid", reranker, weights, held_out)
        self._examples = RankingExamples.concatenate([training, held_out])
        if split.method == "global_time":
            reranker = self._train_network(reranker, weights, self._examples, split)
        self._reranker = replace(reranker, features={})
        return reranker if is_better else None

    def discard(self) -> None:
        """Forgets the network and its examples, so that `add_test_period` gives no reranker."""
        self._reranker = self._examples = None

    def add_test_period(
        self,
        tested: FittedEnsemble,
        retriever: WeightedSumScorer,
        split: Split,
        queries: QueryBatch,
    ) -> NeuralReranker | None:
        """A reranker that has also learned `split.test`, if reranking wins over both periods.

        Args:
            tested: The model that was tested, whose weights the first network adjusts.
            retriever: Its signals with the weights that will be served.
            split: Holds the test clicks, which no network has been fitted on.
            queries: The users' histories at the test.
        """
        if self._reranker is None or self._examples is None:
            return None
        reranker, max_users = refit_features(self._reranker, tested.data), _get_max_users(split)
        test_set = EvaluationSet.from_held_out(split.test, queries, split.before_test, max_users)
        examples = _collect_examples(retriever, reranker, test_set)
        tested_weights = _get_input_weights(tested.pipeline.retriever, reranker)
        if not self._compare_with_blend("test", reranker, tested_weights, examples):
            return None
        examples, self._examples = RankingExamples.concatenate([self._examples, examples]), None
        return self._train_network(
            reranker, _get_input_weights(retriever, reranker), examples, split
        )

    def _train_network(
        self,
        reranker: NeuralReranker,
        weights: np.ndarray,
        examples: RankingExamples,
        split: Split,
        validation: RankingExamples | None = None,
    ) -> NeuralReranker:
        from ns4ar_tf.training.reranker import train_reranker

        seed, expects_drift = self.config.training.seed, split.method == "global_time"
        return train_reranker(reranker, weights, examples, seed, validation, expects_drift)

    def _collect_earlier_examples(
        self, ensemble: FittedEnsemble, reranker: NeuralReranker
    ) -> Iterator[RankingExamples]:
        """The trained signals have seen these windows, so they are 0 there, and no input."""
        retriever, horizon = ensemble.pipeline.retriever, self.config.splitting.horizon_seconds
        zeros = dict.fromkeys(
            retriever.signals, PerItem(np.zeros(ensemble.data.n_items, np.float32))
        )
        for past, clicks in make_earlier_windows(ensemble.data, horizon):
            queries = QueryBatch.from_interactions(past)
            users = EvaluationSet.from_held_out(clicks, queries, max_users=_MAX_USERS_PER_WINDOW)
            signals = zeros | refit_signals(ensemble.options, past)
            yield _collect_examples(
                replace(retriever, signals=signals), refit_features(reranker, past), users
            )

    def _compare_with_blend(
        self, period: str, reranker: NeuralReranker, weights: np.ndarray, examples: RankingExamples
    ) -> bool:
        """Scores `examples`. Returns whether reranking beats `weights`, over all periods."""
        scores, k = examples.inputs @ weights, self.config.training.cutoffs[0]
        linear = evaluate_candidate_scores(examples, scores, k)
        neural = evaluate_candidate_scores(
            examples, scores + reranker.apply_network(examples.inputs), k
        )
        self.report[period] = {"users": len(examples), "linear": linear, "neural": neural}
        return sum(entry["neural"] - entry["linear"] for entry in self.report.values()) > 0


def refit_features(reranker: NeuralReranker, data: Interactions) -> NeuralReranker:
    """`reranker` with its features fitted on `data`. One that `data` no longer allows is 0."""
    fitted, zeros = fit_features(data, reranker.time_scale), np.zeros(data.n_items, np.float32)
    names = reranker.input_names[reranker.signal_count :]
    return replace(reranker, features={name: fitted.get(name, PerItem(zeros)) for name in names})


def _get_max_users(split: Split) -> int:
    return _MAX_USERS_PER_WINDOW if split.method == "global_time" else _MAX_USERS


def _collect_examples(
    retriever: WeightedSumScorer, reranker: NeuralReranker, users: EvaluationSet
) -> RankingExamples:
    names = reranker.input_names[: reranker.signal_count]
    retriever = replace(retriever, signals={name: retriever.signals[name] for name in names})
    return collect_examples(
        retriever, reranker.features, users.queries, users.held_out, users.excluded_items
    )


def _get_input_weights(retriever: WeightedSumScorer, reranker: NeuralReranker) -> np.ndarray:
    return np.array([retriever.weights.get(name, 0) for name in reranker.input_names], np.float32)
