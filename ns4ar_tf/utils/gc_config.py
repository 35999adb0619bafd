"""Keeps Python's garbage collector from repeatedly scanning TensorFlow's million objects."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_PER_COLLECTION = 50_000  # the threshold of the youngest generation
_is_cli_process = False


def configure_for_cli() -> None:
    """Changes process-wide settings, so only the command calls it, never the library."""
    global _is_cli_process
    _is_cli_process = True
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)  # saves a second of collection at exit


@contextmanager
def suspend_gc_for_import() -> Iterator[None]:
    """Wraps a large import of long-lived objects. In the command, they are then frozen."""
    was_enabled = gc.isenabled()
    if _is_cli_process:
        gc.collect()  # frozen garbage would never be collected
    gc.disable()
    try:
        yield
    finally:
        if _is_cli_process:
            gc.freeze()
        if was_enabled:
            gc.enable()
