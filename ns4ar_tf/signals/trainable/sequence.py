"""The base of the signals that predict a user's next click from their latest clicks, in order.

An item's embedding is its own row plus its neighbours' in the graph, X = E + R̃ᵀR̃·E. The weights are
the item table E, the query encoder's parameters and, with item features, a feature table.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy import sparse

from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.errors import InputError
from ns4ar_tf.evaluation.candidates import PipelineValidation
from ns4ar_tf.scorers.base import EPSILON, compute_norms
from ns4ar_tf.scorers.fold_in import fit_feature_regression
from ns4ar_tf.scorers.sequence import EncodeFunction, SequenceScorer
from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.signals import EMBEDDINGS, SIGNALS
from ns4ar_tf.signals.trainable.base import TrainableSignal, TrainedSignal
from ns4ar_tf.signals.trainable.warm_start import WarmStartState
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.validation import Validation

if TYPE_CHECKING:
    from ns4ar_tf.training.trainer import TrainingResult

_MAX_DIM = 64
_INITIAL_ROW_NORM = 0.8
_MAX_MEDIAN_BASKET_SIZE = 10  # clicks that share the timestamp of the median click
_INHERITED_SETTINGS = ("seed", "epochs", "cutoffs", "mirrored")


class SequenceSignal(TrainableSignal):
    """A sequence model. A subclass overrides `make_parameters` and `encode_sequences`.

    This class provides the item embeddings, the batches, the softmax loss and the scorer.
    """

    label: ClassVar[str] = "Sequence model"  # in progress messages
    max_sequence_length: ClassVar[int] = 20
    dropout_rate: ClassVar[float] = 0.4
    # Of the parameters, relative to the item table. Every click updates them, so it is lower.
    learning_rate_multiplier: ClassVar[float] = 0.1
    training_settings: ClassVar[dict[str, Any]] = {
        "temperature": 0.13,
        "pool": 256,
        "region_share": 1 / 16,  # each click is a query, so per-user negatives cost more
        "queue_size": 300,
        "half_rank": 2,
        "popularity_power": 0.8,
        "learning_rate": 0.04,
        "averaging": 0.6,
        "patience": 3,
    }

    def make_parameters(self, dim: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """The query encoder's initial parameters by name, for item embeddings of length `dim`."""
        raise NotImplementedError(f"{type(self).__name__} should override make_parameters.")

    @staticmethod
    def encode_sequences(xp: Any, parameters: dict[str, Any], vectors: Any, mask: Any) -> Any:
        """The queries [B, d]. Only their directions matter. All arrays are float32.

        Args:
            xp: `numpy` in serving, and `tf.experimental.numpy` in training and in the export.
            parameters: The current values of `make_parameters`.
            vectors: [B, max_sequence_length, d], the clicked items' embeddings, the latest first.
                They have unit length before dropout, and the padding after them is zero.
            mask: [B, max_sequence_length], 1.0 at a click and 0.0 at padding.
        """
        raise NotImplementedError("A SequenceSignal should override encode_sequences.")

    def encode_batch(
        self, parameters: dict[str, Any], items: Any, sequences: Any, dropout: Callable[[Any], Any]
    ) -> Any:
        """The queries [B, d] of a training batch, in TensorFlow.

        Args:
            parameters: The tensors of `make_parameters`.
            items: [items, d], the item embeddings.
            sequences: [B, max_sequence_length] item indices, the latest first, padded with -1.
            dropout: Applies dropout to a tensor, in training only.
        """
        from ns4ar_tf.backend import tf
        from ns4ar_tf.encoders.products import normalize_rows, take_rows

        mask = tf.cast(sequences >= 0, tf.float32)
        rows = take_rows(normalize_rows(items), tf.reshape(tf.maximum(sequences, 0), [-1]))
        shape = [-1, self.max_sequence_length, self.model_config.encoder.dim]
        vectors = dropout(tf.reshape(rows, shape)) * mask[:, :, None]
        return self.encode_sequences(tf.experimental.numpy, parameters, vectors, mask)

    def make_scorer(
        self, parameters: dict[str, np.ndarray], items: np.ndarray, item_norms: np.ndarray
    ) -> Vectors | SequenceScorer:
        """The trained model in NumPy.

        Args:
            parameters: The trained values of `make_parameters`.
            items: [items, d], the item embeddings scaled to unit length.
            item_norms: [items], their lengths before that.
        """
        return SequenceScorer(
            items,
            parameters,
            RegisteredEncoder(self.name),
            self.max_sequence_length,
            query_norm=1 / self.model_config.loss.temperature,
        )

    def applies(self) -> bool:
        """Needs a click to predict that is later than another click of the same user.

        Unless the setting `signals` names it, it skips data with large baskets, where most of a
        sequence has one timestamp.
        """
        if (events := self.data.events) is None:
            return False
        is_later = events.times > events.times[events.starts[events.users]]
        if not (is_later & (events.is_first | self.data.repeats)).any():
            return False
        has_large_baskets = np.median(events.positions[1]) > _MAX_MEDIAN_BASKET_SIZE
        return self.name in self.config.run.signals or not has_large_baskets

    def fit(self, split: Split, pipeline: PipelineValidation | None = None) -> TrainedSignal:
        validation = Validation.from_split(split, self.config.training, pipeline)
        weights = self._make_initial_weights()
        result = self._train_from(weights, "train", label=self.label, validation=validation)
        state = WarmStartState.from_weights(result.weights, result.best_epoch)
        return TrainedSignal({self.name: self.convert_to_scorer(state.weights)}, state)

    def partial_fit(
        self, state: WarmStartState, epoch_fraction: float | None, stage: str, label: str
    ) -> TrainedSignal:
        if epoch_fraction is None:
            epochs, weights = state.epochs, self._make_initial_weights()
        else:
            epochs = state.get_epoch_count(epoch_fraction)
            weights = state.resize_embeddings([self.data.n_items])
        result = self._train_from(weights, stage, label=f"{self.label}, again", epochs=epochs)
        state = replace(state, weights=result.weights)
        return TrainedSignal({self.name: self.convert_to_scorer(state.weights)}, state)

    def remap_features(
        self, state: WarmStartState, previous_features: sparse.csr_array | None
    ) -> WarmStartState:
        """Fits a feature table that gives the existing items the vectors that they had."""
        if (features := self.features) is None:
            return state
        item_table, parameters, feature_table = self.split_weights(state.weights)
        if previous_features is None or feature_table is None:
            targets = np.zeros_like(item_table)
        else:
            targets = previous_features @ feature_table
        regression = fit_feature_regression(features[: len(item_table)], targets)
        remapped = regression.coef_.T.astype(np.float32).reshape(features.shape[1], -1)
        return replace(state, weights=[*state.weights[: 1 + len(parameters)], remapped])

    @property
    def features(self) -> sparse.csr_array | None:
        """[items, features], or None if no item has a feature."""
        features = self.data.features
        return features if features is not None and features.nnz else None

    @cached_property
    def model_config(self) -> Config:
        """The settings that this model trains with."""
        values = {name: getattr(self.config.training, name) for name in _INHERITED_SETTINGS}
        values["dim"] = min(self.config.encoder.dim, _MAX_DIM)
        return Config.of(self.training_settings | values, presets=[{}])

    def split_weights(self, weights: list[Any]) -> tuple[Any, dict[str, Any], Any]:
        """The item table, the parameters by name, and the feature table or None.

        A parameter is its weight times `learning_rate_multiplier`. Adam's step does not depend on
        a weight's scale, so this scales the parameter's step.
        """
        item_table, *others = weights
        parameters = {
            name: self.learning_rate_multiplier * weight
            for name, weight in zip(self._initial_parameters, others, strict=False)
        }
        return item_table, parameters, others[-1] if len(others) > len(parameters) else None

    def convert_to_scorer(self, weights: list[np.ndarray]) -> Vectors | SequenceScorer:
        """The scorer for the `weights` of a Keras model that was trained on `data`."""
        from ns4ar_tf.encoders.propagation import normalize_edges

        table, parameters, feature_table = self.split_weights(weights)
        if feature_table is not None:  # an unclicked item's row was trained only as a negative
            table = table * (self.data.popularity > 0)[:, None] + self.features @ feature_table
        edges = normalize_edges(self.data)
        items = table + edges.to_items @ (edges.to_users @ table)
        norms = compute_norms(items) + np.float32(EPSILON)
        return self.make_scorer(parameters, items / norms, norms[:, 0])

    @cached_property
    def _initial_parameters(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(self.config.training.seed)
        return self.make_parameters(self.model_config.encoder.dim, rng)

    def _make_initial_weights(self) -> list[np.ndarray]:
        """The item table starts as the graph model's principal components, or else at random."""
        graph_scorer, dim = self.earlier_scorers.get(EMBEDDINGS), self.model_config.encoder.dim
        if isinstance(graph_scorer, Vectors):
            vectors = graph_scorer.items
            table = vectors @ np.linalg.eigh(vectors.T @ vectors)[1][:, -dim:]
        else:
            rng = np.random.default_rng(self.config.training.seed)
            table = rng.standard_normal((self.data.n_items, dim), np.float32)
        table *= _INITIAL_ROW_NORM / (compute_norms(table) + EPSILON)
        parameters = self._initial_parameters.values()
        weights = [table, *(array / self.learning_rate_multiplier for array in parameters)]
        if self.features is not None:
            weights.append(np.zeros((self.features.shape[1], dim)))
        return [np.asarray(array, np.float32) for array in weights]

    def _train_from(
        self, weights: list[np.ndarray], stage: str, **arguments: Any
    ) -> TrainingResult:
        from ns4ar_tf.signals.trainable.sequence_model import build_sequence_model

        result = self._train(
            self.model_config,
            re.sub(r"[^a-z0-9]+", "-", f"{stage}-{self.name}".lower()),
            replace(self.options, callbacks=()),  # the user's callbacks are for the graph model
            start_from=weights,
            builder=partial(build_sequence_model, self),
            **arguments,
        )
        self.stopwatch.add(result.seconds)
        return result


@dataclass
class RegisteredEncoder:
    """The `encode_sequences` of a signal. A run stores only its registry name or import path."""

    signal_name: str

    def __post_init__(self) -> None:
        signal_class = SIGNALS.load(self.signal_name)
        if not issubclass(signal_class, SequenceSignal):
            raise InputError(f"The signal {self.signal_name!r} should be a SequenceSignal.")
        self._encode: EncodeFunction = signal_class.encode_sequences

    def __call__(self, xp: Any, parameters: dict[str, Any], vectors: Any, mask: Any) -> Any:
        return self._encode(xp, parameters, vectors, mask)
