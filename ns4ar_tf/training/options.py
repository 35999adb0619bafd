"""What a training needs beside its settings. It imports no TensorFlow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TrainingOptions:
    """A run's options that are not stored with it."""

    directory: Path | None = None  # for checkpoints and TensorBoard
    cache_dir: str | None = None
    callbacks: Sequence[Any] = ()
    quiet: bool = False  # no line at the start and the end of each stage
    start_time: float | None = None  # by `time.monotonic`; `time_limit` counts from it, or from now
    stop_time: float = math.inf  # by the same clock; a training ends then, with its best weights
