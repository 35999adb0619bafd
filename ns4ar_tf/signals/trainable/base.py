"""The base of every signal that is trained by gradient descent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.evaluation.candidates import PipelineValidation
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.signals.trainable.warm_start import WarmStartState
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.memory import release_memory
from ns4ar_tf.training.options import TrainingOptions
from ns4ar_tf.utils.progress import Stopwatch

if TYPE_CHECKING:
    from ns4ar_tf.training.trainer import TrainingResult


@dataclass(frozen=True, eq=False)
class TrainedSignal:
    """The result of `TrainableSignal.fit` and `TrainableSignal.partial_fit`."""

    # By signal name. The one with the signal's own name is the query encoder and the item vectors.
    scorers: dict[str, Scorer]
    state: WarmStartState
    chosen_settings: dict[str, Any] = field(default_factory=dict)  # by validation
    report: dict[str, Any] = field(default_factory=dict)  # entries of metrics.json


@dataclass(frozen=True, eq=False)
class TrainableSignal:
    """Trains a model whose score is the inner product of a query's vector and an item's.

    A subclass's module must not import TensorFlow at its top: serving imports it too.

    Args:
        name: The signal's registry name or import path.
        data: The interactions to learn from.
        config: The run's settings.
        options: The run's checkpoint directory, cache directory and callbacks.
        stopwatch: Accumulates the run's seconds.
        earlier_scorers: Those of the signals that were trained on `data` before this one.
    """

    name: str
    data: Interactions
    config: Config
    options: TrainingOptions
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    earlier_scorers: Mapping[str, Scorer] = field(default_factory=dict)

    def applies(self) -> bool:
        """Whether `data` has what this signal needs."""
        return True

    def fit(self, split: Split, pipeline: PipelineValidation | None = None) -> TrainedSignal:
        """Trains on `data`, which is `split.train`.

        Args:
            split: Training stops early on its validation clicks.
            pipeline: With it, training also stops once the pipeline no longer gains.
        """
        raise NotImplementedError(f"{type(self).__name__} should override fit.")

    def partial_fit(
        self, state: WarmStartState, epoch_fraction: float | None, stage: str, label: str
    ) -> TrainedSignal:
        """Trains on `data` without validation.

        Args:
            state: From an earlier fit, whose users and items are the first of those of `data`.
            epoch_fraction: Start from `state.weights`, for this fraction of `state.epochs`.
                With None, train from scratch for all of `state.epochs`.
            stage: Names the checkpoint.
            label: Names the stage in progress messages.
        """
        raise NotImplementedError(f"{type(self).__name__} should override partial_fit.")

    def remap_features(
        self, state: WarmStartState, previous_features: sparse.csr_array | None
    ) -> WarmStartState:
        """`state`, which was trained with `previous_features`, for the item features of `data`."""
        return state

    def _train(
        self, config: Config, stage: str, options: TrainingOptions, **arguments: Any
    ) -> TrainingResult:
        """Calls `trainer.train` on `data`, and frees the Keras model."""
        from ns4ar_tf.training.trainer import train

        result = train(self.data, config, stage, options, **arguments)
        release_memory()
        return result
