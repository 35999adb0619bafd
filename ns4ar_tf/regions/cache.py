"""The disk cache of queues, keyed by data and settings. Entries are memory-mapped."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from ns4ar_tf.persistence import archives, storage
from ns4ar_tf.utils.progress import logger

FORMAT = 1
MAX_CACHE_BYTES = 8 * 2**30  # above this size, the least recently used entries are evicted
# The second alternative matches the temporary file of a killed build.
_ENTRY_PATTERN = re.compile(
    rf"(queues-[0-9a-f]{{24}}|{re.escape(storage.TEMPORARY_PREFIX)}\w+)\.bin"
)

type RowWriter = Callable[[np.ndarray], None]  # appends rows to the table
type TableWriter = Callable[[RowWriter], dict[str, np.ndarray]]


def load_or_build(
    cache_dir: str | None,
    key: dict[str, Any],
    shape: tuple[int, int],
    dtype: type,
    write_table: TableWriter,
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return a table and its auxiliary arrays from the cache, building them on a miss.

    If the cache is not writable, they are built in memory.

    Args:
        cache_dir: The cache directory. None is the platform's user cache directory.
        key: Every input of the result, JSON-serializable.
        shape: The table's shape.
        dtype: The table's dtype.
        write_table: Passes the table's rows, in order, to its argument, and returns the arrays.
    """
    digest = hashlib.sha256(json.dumps([FORMAT, key], sort_keys=True).encode()).hexdigest()[:24]
    try:
        path = _resolve_cache_directory(cache_dir) / f"queues-{digest}.bin"
        return _load_or_build_entry(path, shape, dtype, write_table)
    except OSError as error:
        logger.warning("Regions are not cached (%s). --cache_dir names another directory.", error)
    table = bytearray()
    arrays = write_table(lambda rows: table.extend(rows.astype(dtype).data))
    return np.frombuffer(table, dtype).reshape(shape), arrays


def clear_cache(cache_dir: str | None) -> None:
    """Delete every entry in `cache_dir`, or with None in the platform's user cache directory."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for path in _resolve_cache_directory(cache_dir).iterdir():
            if _ENTRY_PATTERN.fullmatch(path.with_suffix(".bin").name):
                path.unlink(missing_ok=True)


def _resolve_cache_directory(cache_dir: str | None) -> Path:
    if cache_dir:
        return storage.expand_path(cache_dir)
    with contextlib.suppress(RuntimeError):
        if (directory := platformdirs.user_cache_path("ns4ar_tf")).is_absolute():
            return directory
    raise FileNotFoundError("this user has no home directory")


def _load_or_build_entry(
    path: Path, shape: tuple[int, int], dtype: type, write_table: TableWriter
) -> tuple[np.ndarray, dict[str, Any]]:
    if path.exists():
        try:
            return _load_entry(path, shape, dtype)
        except OSError, ValueError, KeyError:
            logger.info("Rebuilding the corrupt cache entry %s", path)
    table_bytes = shape[0] * shape[1] * np.dtype(dtype).itemsize
    _evict_entries(path.parent, table_bytes)
    checksum = 0
    # No memory map: on a full disk write() raises OSError, while a mapped write crashes.
    with storage.write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if shutil.disk_usage(path.parent).free < table_bytes:  # fail before computing the table
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        def append_rows(rows: np.ndarray) -> None:
            nonlocal checksum
            content = rows.astype(dtype, copy=False).data
            file.write(content)
            checksum = zlib.crc32(content, checksum)

        arrays = write_table(append_rows)
        archives.write_archive(path.with_suffix(".npz"), FORMAT, arrays | {"crc": checksum})
    return np.asarray(np.memmap(path, dtype, "r", shape=shape)), arrays


def _load_entry(
    path: Path, shape: tuple[int, int], dtype: type
) -> tuple[np.ndarray, dict[str, Any]]:
    table = np.memmap(path, dtype, "r", shape=shape)
    _, arrays = archives.read_archive(path.with_suffix(".npz"), FORMAT)
    if arrays.pop("crc") != zlib.crc32(table.data):
        raise ValueError("checksum mismatch")
    with contextlib.suppress(OSError):  # the cache may be read-only
        path.touch()
    return np.asarray(table), arrays


def _evict_entries(directory: Path, total_bytes: int) -> None:
    """Evict least recently used entries until a new one of `total_bytes` fits."""
    with contextlib.suppress(OSError):  # another process may evict the same entries
        entries = [path for path in directory.iterdir() if _ENTRY_PATTERN.fullmatch(path.name)]
        for path in sorted(entries, key=lambda path: -path.stat().st_mtime):
            total_bytes += path.stat().st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()
                path.with_suffix(".npz").unlink(missing_ok=True)
