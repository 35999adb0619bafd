"""The neural reranker, served without TensorFlow."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ns4ar_tf.ranking.examples import CANDIDATE_COUNT, RankingExamples, compute_inputs
from ns4ar_tf.ranking.scorer_batch import ScorerBatch
from ns4ar_tf.scorers.base import Scorer

_STANDARDIZATION_USERS = 2000
MAX_STANDARD_SCORE = 5.0  # a request's candidates may lie far outside the training data
_make_placeholder = partial(np.zeros, 0, np.float32)  # until the network is trained


@dataclass(frozen=True, eq=False)
class NeuralReranker:
    """Adds z·linear + relu(z·hidden + hidden_bias)·output to each candidate's retrieval score.

    Args:
        features: The scorers that it reads beside the retriever's.
        input_names: The scorers whose values make up its input, in order.
        signal_count: How many of those, the first, are signals of the retriever.
        time_scale: What `fit_features` was given.
        input_means: [inputs], subtracted from them.
        input_deviations: [inputs], which then divide them to give z.
        linear: [inputs].
        hidden: [inputs, units].
        hidden_bias: [units].
        output: [units].
        epochs: The number of epochs that validated best.
        candidate_count: How many of retrieval's best items it ranks.
    """

    features: dict[str, Scorer]
    input_names: list[str]
    signal_count: int
    time_scale: float | None = None
    input_means: np.ndarray = field(default_factory=_make_placeholder)
    input_deviations: np.ndarray = field(default_factory=_make_placeholder)
    linear: np.ndarray = field(default_factory=_make_placeholder)
    hidden: np.ndarray = field(default_factory=_make_placeholder)
    hidden_bias: np.ndarray = field(default_factory=_make_placeholder)
    output: np.ndarray = field(default_factory=_make_placeholder)
    epochs: int = 0
    candidate_count: int = CANDIDATE_COUNT

    def compute_adjustments(self, batch: ScorerBatch, candidates: np.ndarray) -> np.ndarray:
        """[B, n] for the `candidates` [B, n] that retrieval found in `batch`."""
        return self.apply_network(
            compute_inputs(batch, self.features, self.input_names, candidates)
        )

    def fit_standardization(self, examples: RankingExamples) -> NeuralReranker:
        """A copy that standardises `examples`, and ignores an input that is constant in them."""
        step = len(examples) // _STANDARDIZATION_USERS + 1
        sample = examples.inputs[::step][examples.is_candidate[::step]].astype(np.float64)
        means, deviations = sample.mean(axis=0), sample.std(axis=0)
        deviations[deviations < 1e-6] = np.inf
        return replace(
            self,
            input_means=means.astype(np.float32),
            input_deviations=deviations.astype(np.float32),
        )

    def standardize(self, inputs: np.ndarray) -> np.ndarray:
        """z for `inputs` [..., inputs]."""
        standard_scores = (inputs - self.input_means) / self.input_deviations
        return standard_scores.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE, out=standard_scores)

    def apply_network(self, inputs: np.ndarray) -> np.ndarray:
        """[B, n] from `inputs` [B, n, inputs]."""
        return self.apply_layers(self.standardize(inputs))

    def apply_layers(self, standard_scores: np.ndarray) -> np.ndarray:
        """[B, n] from z, the `standard_scores` [B, n, inputs]."""
        z = standard_scores.reshape(-1, standard_scores.shape[2])
        activations = np.maximum(z @ self.hidden + self.hidden_bias, 0)
        return (z @ self.linear + activations @ self.output).reshape(standard_scores.shape[:2])
