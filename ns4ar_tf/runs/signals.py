"""Fits a run's untrained signals and baselines. It needs no TensorFlow."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.evaluation.metrics import EvaluationSet, compute_validation_score
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.runs.time_budget import TimeBudget
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.scorers.validation import validate_scorer
from ns4ar_tf.signals import ALL, BASELINES, EMBEDDINGS, POPULARITY, SIGNALS
from ns4ar_tf.signals.base import Options, Signal
from ns4ar_tf.signals.event_types import EventSignal
from ns4ar_tf.signals.popularity import Popularity
from ns4ar_tf.signals.trainable.base import TrainableSignal
from ns4ar_tf.signals.trend import FittedTrend, Trend
from ns4ar_tf.training.config import Config

_TUNING_USERS = 3000
_ALWAYS_FITTED = (Popularity, Trend, FittedTrend)  # whatever the time limit


def get_trainable_signals(config: Config) -> list[str]:
    """The names of the signals that `config` trains by gradient descent, the graph model first."""
    if not config.run.blend:
        return [EMBEDDINGS]
    return [name for name in _get_signal_names(config) if _is_trainable(name)]


def get_untrained_signals(config: Config) -> list[str]:
    """The names of the other signals that `config` offers to validation."""
    return [name for name in _get_signal_names(config) if not _is_trainable(name)]


def get_custom_signals(config: Config) -> list[str]:
    """The names of the user's untrained signals in `config`. Each is also a baseline."""
    return [name for name in get_untrained_signals(config) if name not in SIGNALS.built_in]


def make_signal(name: str, data: Interactions) -> Signal:
    """The signal or baseline `name`, such as "trend" or "event_trend[view]", to fit on `data`."""
    name, _, event_name = name.partition("[")
    signal_class = _load_signal_class(name)
    return signal_class(data, event_name[:-1]) if event_name else signal_class(data)


@dataclass(eq=False)
class SignalTuner:
    """Fits untrained signals and baselines, each with the options that validate best.

    Args:
        split: They are fitted on its training partition.
        config: Gives the K to validate at.
        budget: Decides which of them there is time for.
    """

    split: Split
    config: Config
    budget: TimeBudget = field(default_factory=TimeBudget)
    # By class and event type, since a baseline may be a signal under another name.
    _chosen_options: dict[tuple[type, str | None], Options] = field(default_factory=dict)

    def tune_signals(
        self, names: Iterable[str], max_time_share: float = 1
    ) -> tuple[dict[str, Scorer], dict[str, Options]]:
        """The scorers and the options of those of `names` that apply.

        Args:
            names: Signals or baselines.
            max_time_share: The share of the budget's available time that one of them may take.
        """
        data, scorers, options = self.split.train, {}, {}
        may_read_impressions = self.split.has_past_impressions or self.split.version == 1
        for name in _expand_event_types(names, data):
            signal = make_signal(name, data)
            if not (
                signal.applies() and (tuned := self._tune_in_time(name, signal, max_time_share))
            ):
                continue
            scorer, chosen = tuned
            if may_read_impressions or getattr(scorer, "source", None) != "shown":
                scorers[name], options[name] = validate_scorer(name, scorer, data), chosen
        return scorers, options

    def _tune_in_time(
        self, name: str, signal: Signal, max_time_share: float
    ) -> tuple[Scorer, Options] | None:
        fit_count = 1 + sum(len(values) - 1 for values in signal.choices.values())
        return self.budget.run_stage(
            name,
            lambda _: self._tune_signal(signal),
            refit_share=1 / fit_count,
            max_share=max_time_share,
            is_required=type(signal) in _ALWAYS_FITTED,
        )

    def _tune_signal(self, signal: Signal) -> tuple[Scorer, Options]:
        key = type(signal), getattr(signal, "event_name", None)
        if options := self._chosen_options.get(key):
            return signal.fit(**options), options
        scorer, self._chosen_options[key] = signal.tuned(self._validate_scorer)
        return scorer, self._chosen_options[key]

    def _validate_scorer(self, scorer: Scorer) -> float:
        k = self.config.training.cutoffs[0]
        metrics = self._validation_set.evaluate(RankingPipeline.from_scorers(alone=scorer), [k])
        return compute_validation_score(metrics, k)

    @cached_property
    def _validation_set(self) -> EvaluationSet:
        queries = QueryBatch.from_interactions(self.split.train)
        return EvaluationSet.from_held_out(self.split.valid, queries, max_users=_TUNING_USERS)


def refit_signals(options: Mapping[str, Options], data: Interactions) -> dict[str, Scorer]:
    """Each signal or baseline that `options` names, fitted with them on `data`."""
    return {
        name: validate_scorer(name, make_signal(name, data).fit(**chosen), data)
        for name, chosen in options.items()
    }


def _get_signal_names(config: Config) -> list[str]:
    names = [EMBEDDINGS, POPULARITY]
    for name in config.run.signals:
        names += SIGNALS.built_in if name == ALL else [name]
    return [name for name in dict.fromkeys(names) if name not in config.run.exclude_signals]


def _load_signal_class(name: str) -> type:
    return (BASELINES if name in BASELINES.built_in else SIGNALS).load(name)


def _is_trainable(name: str) -> bool:
    return issubclass(_load_signal_class(name), TrainableSignal)


def _expand_event_types(names: Iterable[str], data: Interactions) -> Iterator[str]:
    for name in names:
        if issubclass(_load_signal_class(name), EventSignal):
            yield from (f"{name}[{event_name}]" for event_name in data.event_names)
        else:
            yield name
