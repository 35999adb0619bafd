"""Measures and limits the CPU time of a run's training.

Unlike wall time, it does not depend on the machine's load or on the runs that execute in parallel.
"""

import math
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ns4ar_tf.data import Split
from ns4ar_tf.runs.stages import RunResult, run_stages
from ns4ar_tf.training.callbacks import TimeLimit
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.options import TrainingOptions
from ns4ar_tf.training.validation import SCORE_KEY


class CpuTimer(TimeLimit):
    """Records the CPU seconds from its construction to the end of each validated epoch.

    Args:
        limit: The first training ends after the step that reaches these seconds. Later trainings,
            such as a refit for the validated number of epochs, have no limit.
    """

    def __init__(self, limit: float | None = None) -> None:
        self._start_time = time.process_time()
        super().__init__(math.inf if limit is None else self._start_time + limit, time.process_time)
        self.epoch_seconds: list[float] = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if SCORE_KEY in logs:
            self.epoch_seconds.append(time.process_time() - self._start_time)

    def on_train_end(self, logs: Any = None) -> None:
        self._stop_time = math.inf
        self.set_model(None)  # the caller's reference to this timer must not keep the model alive


def run_with_timer(
    split: Split,
    config: Config,
    cache_dir: str | None,
    cpu_limit: float | None,
    callbacks: Sequence[Any] = (),
    is_trial: bool = False,
) -> tuple[RunResult, list[float]]:
    """Trains without testing. Returns the run and `CpuTimer.epoch_seconds`.

    Args:
        split: The data.
        config: The run's settings.
        cache_dir: The directory of the region cache. With None, a run whose time is reported or
            limited builds its own regions, so that its time includes them.
        cpu_limit: The CPU seconds for precomputation, training and validation, or None.
        callbacks: Further Keras callbacks.
        is_trial: Whether the run is a search's trial, which is not refitted and reports no time.
    """
    if is_trial:
        disabled = dict.fromkeys(("refit", "serve", "pipeline_stopping"), False)
        config = config.replace_values(disabled | {"rerank": bool(config.run.rerank)})
    uses_cache = cache_dir is not None or (is_trial and cpu_limit is None)
    with nullcontext(cache_dir) if uses_cache else tempfile.TemporaryDirectory() as directory:
        timer = CpuTimer(cpu_limit)
        options = TrainingOptions(cache_dir=directory, callbacks=[timer, *callbacks], quiet=True)
        return run_stages(split, config, options, report=False), timer.epoch_seconds
