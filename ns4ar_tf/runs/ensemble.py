"""A run's fitted pipeline, with the state that is needed to fit it again."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.signals import EMBEDDINGS, POPULARITY
from ns4ar_tf.signals.base import Options
from ns4ar_tf.signals.trainable.warm_start import WarmStartState


@dataclass(frozen=True, eq=False)
class FittedEnsemble:
    data: Interactions  # the training interactions
    pipeline: RankingPipeline
    warm_start_states: dict[str, WarmStartState]  # of each trainable signal
    options: dict[str, Options] = field(default_factory=dict)  # of each other signal
    graph_weights: dict[str, float] = field(default_factory=dict)  # the graph model's alone

    def replace_signals(self, signals: dict[str, Scorer]) -> FittedEnsemble:
        """A copy whose retriever has `signals`, with the same weights."""
        retriever = replace(self.pipeline.retriever, signals=signals)
        return replace(self, pipeline=replace(self.pipeline, retriever=retriever))

    def drop_scorers(self, kept_names: Collection[str] = ()) -> FittedEnsemble:
        """A copy without the signals that a refit replaces, which frees their memory.

        Args:
            kept_names: Signals that the refit reads.
        """
        names = {*kept_names, *[EMBEDDINGS] * self.has_frozen_embeddings}
        signals = self.pipeline.retriever.signals
        return self.replace_signals({name: signals[name] for name in names & signals.keys()})

    def drop_unused_signals(self) -> FittedEnsemble:
        """A copy without the signals that have no weight. Such embeddings stay, frozen."""
        retriever = self.pipeline.retriever

        def filter_used[Value](by_signal: dict[str, Value], *kept: str) -> dict[str, Value]:
            used_names = {POPULARITY, *retriever.weights, *kept}
            return {name: value for name, value in by_signal.items() if name in used_names}

        return replace(
            self.replace_signals(filter_used(retriever.signals, EMBEDDINGS)),
            warm_start_states=filter_used(self.warm_start_states),
            options=filter_used(self.options),
            graph_weights=self.graph_weights if EMBEDDINGS in retriever.weights else {},
        )

    @property
    def has_frozen_embeddings(self) -> bool:
        """Whether it has embeddings for related items and the export alone, which never retrain."""
        return EMBEDDINGS in self.pipeline.retriever.signals.keys() - self.warm_start_states.keys()
