"""Progress goes to standard error, so that standard output holds results alone."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tqdm.auto

logger = logging.getLogger("ns4ar_tf")
_LOG_INTERVAL_SECONDS = 60
_LOG_FORMAT = "{desc}: {percentage:.0f}% in {elapsed}, about {remaining} left"


class _LoggedProgressBar(tqdm.tqdm):
    """Logs its status as a whole line, for a file or a pipe."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # otherwise tqdm is erasing the bar
            logger.info("%s", str(self))  # formatted now, since the bar changes


def make_progress_bar(
    steps: Iterable[Any] | None, label: str, log_format: str = _LOG_FORMAT, **options: Any
) -> tqdm.tqdm:
    """A bar on a terminal or in a notebook, after 0.5 s. Elsewhere, a log line every minute.

    Args:
        steps: What to iterate over, or None to call the bar's `update`.
        label: Names the work.
        log_format: tqdm's `bar_format` for the log line.
        **options: Further options of tqdm.
    """
    options |= {"desc": label, "leave": False}
    bar = tqdm.auto.tqdm(steps, delay=0.5, disable=None, **options)
    if not bar.disable:
        return bar
    options |= {"bar_format": log_format, "miniters": 1, "smoothing": 0}
    interval = _LOG_INTERVAL_SECONDS
    return _LoggedProgressBar(steps, delay=interval, mininterval=interval, **options)


def log_stage_start(label: str) -> None:
    """Logs that the stage `label` starts, unless a terminal will show its progress bar."""
    if not (sys.stderr and sys.stderr.isatty()):
        logger.info("%s: started", label)


class Stopwatch:
    """Accumulates seconds by category."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def add(self, seconds: Mapping[str, float]) -> None:
        """Adds `seconds`, by category."""
        for category, duration in seconds.items():
            self.seconds[category] = self.seconds.get(category, 0) + duration

    @contextmanager
    def measure_time(self, category: str) -> Iterator[None]:
        """Adds the duration of the `with` block to `category`."""
        start = time.perf_counter()
        yield
        self.add({category: time.perf_counter() - start})
