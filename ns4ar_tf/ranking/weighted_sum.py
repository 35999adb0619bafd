"""The weighted sum of signals, by which the pipeline retrieves."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.signals import EMBEDDINGS, POPULARITY

type SignalWeights = Mapping[str, float]


@dataclass(frozen=True, eq=False)
class WeightedSumScorer:
    """An item's score is the sum, over the signals that have a weight, of weight × signal."""

    signals: dict[str, Scorer]
    weights: dict[str, float]

    @classmethod
    def from_scorers(cls, **signals: Scorer) -> WeightedSumScorer:
        """The plain sum of `signals`."""
        return cls(signals, dict.fromkeys(signals, 1.0))

    @classmethod
    def from_embeddings(cls, users: np.ndarray, items: np.ndarray) -> WeightedSumScorer:
        """From the Keras model's `users` and `items`, whose last column adds a bias."""
        embeddings = Vectors(np.ascontiguousarray(items[:, :-1]), users[:, :-1])
        signals = {EMBEDDINGS: embeddings, POPULARITY: PerItem(items[:, -1].copy())}
        return cls.from_scorers(**signals)

    @property
    def embeddings(self) -> Vectors:
        """The graph model's scorer."""
        scorer = self.signals[EMBEDDINGS]
        assert isinstance(scorer, Vectors)
        return scorer

    def get_weighted[Kind](self, scorer_class: type[Kind]) -> dict[str, Kind]:
        """The signals of `scorer_class` that have a weight."""
        return {
            name: scorer
            for name, scorer in self.signals.items()
            if isinstance(scorer, scorer_class) and self.weights.get(name)
        }

    def get_used_scorers(self, extra_names: Collection[str] = ()) -> dict[str, Scorer]:
        """The signals that have a weight or are in `extra_names`, and those that scale them."""
        names = {name for name in self.signals if self.weights.get(name) or name in extra_names}
        names |= {getattr(self.signals[name], "spread_of", None) or name for name in names}
        return {name: scorer for name, scorer in self.signals.items() if name in names}

    def compute_bias(self, item_count: int) -> np.ndarray:
        """[item_count]: the weighted sum of the signals that are the same for every query."""
        bias = np.zeros(item_count, np.float32)
        for name, scorer in self.get_weighted(PerItem).items():
            bias += np.float32(self.weights[name]) * scorer.scores
        return bias
