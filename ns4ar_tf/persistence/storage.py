"""Atomic writes, JSON files and format versions."""

import io
import json
import os
import secrets
import shutil
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.urls import Url, is_url

TEMPORARY_PREFIX = ".ns4ar-partial-"

type FileVersion = tuple[int, int, int]  # inode, modification time and size


class NewerFormatError(InputError):
    """A later release wrote the file."""


def get_file_version(status: os.stat_result) -> FileVersion:
    """Return the part of `status` that changes when the file is replaced or written to."""
    return status.st_ino, status.st_mtime_ns, status.st_size


class OpenFile:
    """An open `file` that is read like `path`, and stays readable after `path` is replaced."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._lock = path, file, threading.Lock()
        self._version = self._get_version()
        weakref.finalize(self, file.close)

    @contextmanager
    def open(self, mode: str = "rb") -> Iterator[BinaryIO]:
        """Yield the file at offset 0. `mode` is there for compatibility with `Path.open`."""
        with self._lock:
            self.check_unmodified()
            self._file.seek(0)
            yield self._file
            self.check_unmodified()

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def check_unmodified(self) -> None:
        """Raise InputError if another program has written to the file since it was opened."""
        if self._get_version() != self._version:
            raise InputError(f"{self} was modified in place after it was loaded. Load it again.")

    def _get_version(self) -> FileVersion | None:
        if isinstance(self._file, io.BytesIO):  # unpickled
            return None
        return get_file_version(os.fstat(self._file.fileno()))

    def __str__(self) -> str:
        return str(self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFile, (self._path, io.BytesIO(self.read_bytes()))


type Source = Path | OpenFile


def expand_path(path: str | Path) -> Path:
    """Expand a leading `~` of `path`, which a shell does not do in `--out=~/runs`."""
    if is_url(path):
        raise InputError(f"{Url.parse(str(path))} is a URL, where a local path is needed.")
    return Path(os.path.expanduser(path))  # noqa: PTH111, since Path's raises for a name like ~x


def make_temporary_path(directory: Path, suffix: str = "") -> Path:
    """Return an unused hidden path in `directory` that ends with `suffix`."""
    return directory / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}{suffix}"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path.parent, path.suffix)
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link `source` to `target`, or copy it on a file system without hard links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_json(source: Source) -> dict[str, Any]:
    """Return the JSON object in `source`, or raise InputError."""
    try:
        content = json.loads(source.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{source} does not exist.") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{source} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{source} should hold a JSON object, {{...}}.")
    return content


def check_version(source: Source, version: Any, max_version: int) -> None:
    """Raise InputError unless the format `version` of `source` is at most `max_version`."""
    if not isinstance(version, int):
        raise InputError(f"{source} is damaged or not from ns4ar_tf: it has no format version.")
    if version > max_version:
        raise NewerFormatError(
            f"{source} has format {version}, and this release reads up to format {max_version}. "
            "Upgrade ns4ar_tf."
        )
