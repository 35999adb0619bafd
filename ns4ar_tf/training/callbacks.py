"""Keras callbacks for validation and early stopping, the time limit, checkpoints, and progress."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ns4ar_tf.backend import keras
from ns4ar_tf.errors import InputError
from ns4ar_tf.training.cluster import Cluster
from ns4ar_tf.training.negatives import describe_negatives
from ns4ar_tf.training.state import TrainingState
from ns4ar_tf.training.validation import SCORE_KEY, Validation
from ns4ar_tf.utils.progress import logger, make_progress_bar

type Logs = dict[str, Any]
_CHECKPOINT_INTERVAL_FACTOR = 20  # times the duration of a save
_WEIGHTS_SAVED_PER_SECOND = 15e6  # with the optimizer's state; an estimate for the first save


class EpochEvaluator(keras.callbacks.Callback):
    """Averages the weights, validates and stops early. Records each epoch in `logs` and `state`."""

    def __init__(
        self,
        state: TrainingState,
        validation: Validation | None,
        cluster: Cluster,
        clicks_per_epoch: int,
    ) -> None:
        super().__init__()
        self._state, self._validation = state, validation
        self._cluster, self._clicks_per_epoch = cluster, clicks_per_epoch

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._start_time = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        model, state = self.model, self._state
        model.sampler.end_epoch(epoch, model.vectors)
        weights = model.encoder.get_weights()
        if not (math.isfinite(logs["loss"]) and all(np.isfinite(w).all() for w in weights)):
            raise InputError(
                f"The loss stopped being finite in epoch {epoch + 1}. Lower --learning_rate. "
                "The last good checkpoint, if any, is kept."
            )
        decay = np.float32(model.settings.averaging)
        pairs = zip(state.averaged or weights, weights, strict=True)
        state.averaged = [new + decay * (old - new) for old, new in pairs]
        train_end_time = time.perf_counter()

        valid_clicks = self._validation.clicks if self._validation else None
        logs.update(describe_negatives(model.step_values, model.sampler, valid_clicks))
        score = float(epoch)  # without validation, the last epoch is the best
        if self._validation:
            model.encoder.set_weights(state.averaged)
            vectors = model.vectors()
            model.encoder.set_weights(weights)
            metrics = self._validation.compute_metrics(*vectors)
            logs.update({f"valid/{name}": value for name, value in metrics.items()})
            score = logs[SCORE_KEY] = self._cluster.broadcast_from_chief(metrics["merit"])
        if score > state.best_score:
            state.best, state.best_score, state.best_epoch = state.averaged, score, epoch + 1
        logs["seconds/train"] = train_end_time - self._start_time
        logs["seconds/validate"] = time.perf_counter() - train_end_time
        logs["clicks_per_second"] = self._clicks_per_epoch / logs["seconds/train"]
        state.history.append({name: float(value) for name, value in logs.items()})
        if self._validation:
            patience = model.settings.patience
            model.stop_training |= self._validation.should_stop(state.history, patience)


class TimeLimit(keras.callbacks.Callback):
    """Ends the training after the step that reaches `stop_time`. That epoch is still validated.

    Args:
        stop_time: A value of `clock`.
        clock: Returns the time in seconds.
    """

    def __init__(self, stop_time: float, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._stop_time, self._clock = stop_time, clock

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self.model.stop_training |= self._clock() >= self._stop_time


class CheckpointSaver(keras.callbacks.Callback):
    """Saves after an epoch, at intervals that keep writing under 5% of the training time."""

    def __init__(self, state: TrainingState, path: Path) -> None:
        super().__init__()
        self._state, self._path = state, path

    def on_train_begin(self, logs: Logs | None = None) -> None:
        weight_count = sum(math.prod(weight.shape) for weight in self.model.weights)
        self._next_save_time = (
            time.monotonic()
            + _CHECKPOINT_INTERVAL_FACTOR * weight_count / _WEIGHTS_SAVED_PER_SECOND
        )

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        # The last epoch is saved by the trainer, marked as finished.
        if (start := time.monotonic()) >= self._next_save_time and not self.model.stop_training:
            self._state.save(self._path, self.model)
            self._next_save_time = start + _CHECKPOINT_INTERVAL_FACTOR * (time.monotonic() - start)


class ProgressReporter(keras.callbacks.Callback):
    """One progress bar for a stage, and a summary line. Each epoch's line is at debug level."""

    def __init__(self, state: TrainingState, stage: str, label: str, quiet: bool) -> None:
        super().__init__()
        self._state, self._stage, self._label = state, stage, label
        self._log_summary = logger.debug if quiet else logger.info
        self._bar: Any = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        # It counts steps, to advance within a long epoch. The total ignores early stopping.
        steps = self.params["steps"]
        self._bar = make_progress_bar(
            None,
            self._label,
            log_format="{desc}: {elapsed} elapsed, at most {remaining} left{postfix}",
            initial=len(self._state.history) * steps,
            total=self.params["epochs"] * steps,
            bar_format="{desc} |{bar}| {elapsed}{postfix}",
        )

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        status = [f"epoch {epoch + 1} of at most {self.params['epochs']}"]
        status += map(_format_metric, self._state.history[-1:])
        self._bar.set_postfix_str(", ".join(status), refresh=False)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._bar.update()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        metric, seconds = _format_metric(logs), logs["seconds/train"]
        logger.debug("%s epoch %3d  %s  %.1f s", self._stage, epoch + 1, metric, seconds)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self.close()
        history, best_epoch = self._state.history, self._state.best_epoch
        epochs = "1 epoch" if len(history) == 1 else f"{len(history)} epochs"
        metric = _format_metric(history[best_epoch - 1])
        if best_epoch < len(history):
            metric += f" at epoch {best_epoch}"
        self._log_summary("%s: %s in %.1f s, %s", self._label, epochs, self._state.seconds, metric)

    def close(self) -> None:
        """Removes the bar. Keras skips `on_train_end` if training raises."""
        if self._bar is not None:
            self._bar.close()


def _format_metric(logs: Logs) -> str:
    """An epoch's Recall on validation, or else its loss, as text."""
    for name, value in logs.items():
        if name.startswith("valid/recall"):
            return f"validation {name.removeprefix('valid/').capitalize()} {value:.4f}"
    return f"loss {logs['loss']:.4f}"
