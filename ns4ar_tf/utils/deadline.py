"""A cooperative timeout: long loops call `check_deadline`."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class DeadlineExceededError(Exception):
    """The work in a `set_timeout` block ran out of time."""


@contextmanager
def set_timeout(seconds: float) -> Iterator[None]:
    """Within the block, and in this thread, `check_deadline` raises after `seconds`."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_deadline() -> None:
    """Raises DeadlineExceededError if the innermost `set_timeout` has expired."""
    if time.monotonic() > _deadline.get():
        raise DeadlineExceededError
