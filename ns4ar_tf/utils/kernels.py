"""Compiles the loops that NumPy cannot express."""

import pickle
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from numba import njit
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.serialize import dumps

from ns4ar_tf.utils.progress import logger


class _ChecksummedSerializer(CompileResultCacheImpl):
    """Adds zlib's checksum. Numba has none, and would load and run corrupt machine code."""

    def reduce(self, compile_result: Any) -> bytes:
        return zlib.compress(dumps(super().reduce(compile_result)), 1)

    def rebuild(self, target_context: Any, payload: bytes) -> Any:
        return super().rebuild(target_context, pickle.loads(zlib.decompress(payload)))


class _FaultTolerantCache(FunctionCache):
    """Treats an unreadable or corrupt file as a cache miss, and ignores a failed write."""

    _impl_class = _ChecksummedSerializer

    def load_overload(self, *arguments: Any) -> Any:
        try:
            if (compiled := super().load_overload(*arguments)) is not None:
                return compiled
        except Exception:  # unpickling corrupt data can raise any type
            with suppress(OSError):
                self.flush()  # writes an empty index, so that `save_overload` can read it
        _log_compilation()
        return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(Exception):  # also reads the index, which `flush` may have failed to replace
            super().save_overload(*arguments)


@cache  # so that it is logged once
def _log_compilation() -> None:
    if sys.stderr and sys.stderr.isatty():
        logger.info("Compiling some loops, which takes a few seconds on first use.")


def compile_kernel(function: Callable[..., Any], **options: Any) -> Any:
    """`function` compiled by Numba on first use. It releases the global interpreter lock.

    Args:
        function: A loop over arrays.
        **options: Further options of `numba.njit`.
    """
    compiled = njit(function, nogil=True, **options)
    with suppress(RuntimeError):  # no cache directory is writable, so each process compiles
        compiled._cache = _FaultTolerantCache(function)  # what `cache=True` does
    return compiled
