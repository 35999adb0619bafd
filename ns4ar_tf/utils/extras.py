"""The message for a missing optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager

from ns4ar_tf.errors import InputError


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps imports that `purpose` needs. If one fails, the error names the `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}, which is not installed. "
            f"Install ns4ar_tf again, adding [{extra}] to its name. "
            f"In a clone: pip install '.[{extra}]'"
        ) from None
