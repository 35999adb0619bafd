"""Trains one model on one set of clicks."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.errors import InputError
from ns4ar_tf.training import memory
from ns4ar_tf.training.batches import Batches
from ns4ar_tf.training.callbacks import CheckpointSaver, EpochEvaluator, ProgressReporter, TimeLimit
from ns4ar_tf.training.cluster import find_cluster, log_device
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.model import LossModel
from ns4ar_tf.training.options import TrainingOptions
from ns4ar_tf.training.pipeline import Pipeline
from ns4ar_tf.training.state import TrainingState
from ns4ar_tf.training.tensorboard_logger import TensorBoardLogger
from ns4ar_tf.training.validation import Validation
from ns4ar_tf.utils.deadline import set_timeout
from ns4ar_tf.utils.progress import log_stage_start, logger


@dataclass(frozen=True, eq=False)
class TrainingResult:
    user_vectors: np.ndarray
    item_vectors: np.ndarray
    history: list[dict[str, float]]
    best_epoch: int
    best_score: float  # on validation
    steps: int
    batch_size: int
    seconds: dict[str, float]
    weights: list[np.ndarray]  # the encoder's best: the user table, the item table, any others


def build(
    data: Interactions,
    config: Config,
    cache_dir: str | None = None,
    start_from: list[np.ndarray] | None = None,
    model_class: type[LossModel] = LossModel,
) -> tuple[LossModel, Pipeline]:
    """The compiled Keras model and its input: `model.fit(pipeline.dataset())` trains an epoch.

    Args:
        data: The clicks to learn from.
        config: The run's settings.
        cache_dir: Where the sampler may cache what it precomputes.
        start_from: The encoder's initial weights, ordered as by its `get_weights`.
        model_class: A subclass of `LossModel`, such as one with its own `train_step`.
    """
    cluster = find_cluster(config.training.mirrored)
    if start_from is not None:
        config = _disable_svd(config, data)
    with cluster.strategy.scope():
        model = model_class(data, config, cache_dir)
    if start_from is not None:
        model.encoder.set_weights(start_from)
    return model, Pipeline(model, cluster.strategy.num_replicas_in_sync, cluster.workers)


def train(
    data: Interactions,
    config: Config,
    stage: str,
    options: TrainingOptions,
    validation: Validation | None = None,
    epochs: int | None = None,
    start_from: list[np.ndarray] | None = None,
    label: str | None = None,
    builder: Callable[..., tuple[Any, Batches]] = build,
) -> TrainingResult:
    """Stops early on `validation` and keeps the best weights, or else runs all of `epochs`.

    Args:
        data: The clicks to learn from.
        config: The run's settings.
        stage: Names the checkpoint and the TensorBoard log.
        options: The run's checkpoint directory, cache directory and callbacks.
        validation: Evaluates each epoch.
        epochs: The maximum number of epochs. By default, the setting's.
        start_from: The encoder's initial weights, ordered as by its `get_weights`.
        label: Names the training in progress messages. By default, `stage`.
        builder: Makes the model and its input, from the first four arguments of `build`.
    """
    start, label = time.perf_counter(), label or stage
    if not options.quiet:
        log_stage_start(label)
    cluster, epochs = find_cluster(config.training.mirrored), epochs or config.training.epochs
    checkpoint = options.directory / f"checkpoint-{stage}.npz" if options.directory else None
    # The chief decides: another worker may have looked before the chief cleared an old run.
    is_resuming = cluster.broadcast_from_chief(checkpoint is not None and checkpoint.exists())
    build_config = _disable_svd(config, data) if is_resuming else config
    model, pipeline = builder(data, build_config, options.cache_dir, start_from)
    memory.release_memory()
    state = _restore_state(checkpoint, model) if is_resuming and checkpoint else TrainingState()
    completed_epochs, earlier_seconds = len(state.history), state.seconds
    if not state.finished and completed_epochs < epochs:
        log_device(model.encoder.weights[0].value.device, cluster.strategy.num_replicas_in_sync)
        progress = ProgressReporter(state, stage, label, options.quiet)
        callbacks = [EpochEvaluator(state, validation, cluster, pipeline.clicks_per_epoch)]
        callbacks += [progress, TimeLimit(options.stop_time), *options.callbacks]
        if checkpoint and cluster.is_chief:
            tensorboard = TensorBoardLogger(
                state, checkpoint.parent / "tensorboard" / stage, config.to_dict()
            )
            callbacks += [tensorboard, CheckpointSaver(state, checkpoint)]
        batches = pipeline.dataset(epochs, first_epoch=completed_epochs)
        if cluster.strategy.num_replicas_in_sync > 1:
            batches = cluster.strategy.distribute_datasets_from_function(lambda _: batches)
        with closing(progress), set_timeout(math.inf):  # TimeLimit ends it, and keeps its weights
            model.fit(
                batches,
                initial_epoch=completed_epochs,
                epochs=epochs,
                steps_per_epoch=pipeline.steps_per_epoch,
                callbacks=callbacks,
                verbose=0,
            )
        state.finished = True
        if checkpoint and cluster.is_chief:
            state.save(checkpoint, model)

    model.encoder.set_weights(state.best)
    user_vectors, item_vectors = model.vectors()
    seconds = {
        "regions": model.sampler.setup_seconds,
        "evaluate": sum(entry["seconds/validate"] for entry in state.history),
    }
    seconds["train"] = time.perf_counter() - start + earlier_seconds - sum(seconds.values())
    steps = len(state.history) * pipeline.steps_per_epoch
    batch_size = pipeline.clicks_per_epoch // pipeline.steps_per_epoch
    return TrainingResult(
        user_vectors,
        item_vectors,
        state.history,
        state.best_epoch,
        state.best_score,
        steps,
        batch_size,
        seconds,
        state.best,
    )


def _disable_svd(config: Config, data: Interactions) -> Config:
    """Skips the SVD initializer, which takes seconds, for tables that will be overwritten."""
    config = config.resolve_for_data(data)
    is_svd = config.encoder.initializer == "svd"
    return config.replace_values({"initializer": "normal"}) if is_svd else config


def _restore_state(checkpoint: Path, model: LossModel) -> TrainingState:
    if not checkpoint.exists():
        raise InputError(f"This worker cannot see {checkpoint}. --out must be a shared directory.")
    state = TrainingState.restore(checkpoint, model)
    logger.info("Resuming after epoch %d of %s", len(state.history), checkpoint)
    return state
