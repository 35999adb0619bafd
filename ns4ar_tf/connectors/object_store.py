"""Copies files from and to S3, so that the local readers and writers serve every format."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePosixPath

import pyarrow as pa
from pyarrow import fs

from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import ownership, storage
from ns4ar_tf.utils.urls import Url

_CONCURRENT_TRANSFERS = 8


def download_objects(url: Url, root: Path) -> Path:
    """Copies the object, prefix or glob at `url` to `root`/BUCKET/KEY, and returns that path."""
    pattern = _get_object_path(url)
    with _connect(url, "read") as filesystem:
        if filesystem.get_file_info(str(pattern)).is_file:
            names = [pattern]
        else:
            prefix = "/".join(takewhile(lambda part: not {*"*["} & {*part}, pattern.parts))
            names = [
                name
                for name in _list_objects(filesystem, prefix, recursive=True)
                if any(path.full_match(pattern) for path in (name, *name.parents))
            ]
        if not names:
            raise InputError(f"There is no object at {url}.")
        for name in names:
            if ".." in name.parts:
                raise InputError(f"s3://{name} cannot be read, as its key has '..'.")
            (root / name).parent.mkdir(parents=True, exist_ok=True)
        _copy_files({name: root / name for name in names}, filesystem, fs.LocalFileSystem())
    return root / pattern


@contextmanager
def replace_object(url: Url) -> Iterator[Path]:
    """Yields a local path, whose file replaces the lists at `url` if the block succeeds."""
    name = _get_object_path(url)
    with _connect(url, "written") as filesystem:
        _check_replaceable(filesystem, name)
    with tempfile.TemporaryDirectory() as directory:
        yield (path := Path(directory, name.name))
        with _connect(url, "written") as filesystem:
            _check_replaceable(filesystem, name)
            _copy_files({path: name}, fs.LocalFileSystem(), filesystem)


@contextmanager
def replace_parts(url: Url, marker: str) -> Iterator[Path]:
    """Yields a local directory, whose files replace the lists below `url` if the block succeeds.

    S3 has no atomic rename. The files are first uploaded to a hidden prefix, and the file `marker`
    is absent while they take the place of the old ones.
    """
    prefix = _get_object_path(url)
    with _connect(url, "written") as filesystem:
        _list_replaceable_parts(filesystem, prefix)
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)
        paths = sorted(Path(directory).iterdir(), key=lambda path: (path.name == marker, path))
        staging = prefix / storage.make_temporary_path(Path()).name
        with _connect(url, "written") as filesystem:
            try:
                uploads = {path: staging / path.name for path in paths}
                _copy_files(uploads, fs.LocalFileSystem(), filesystem)
                old_parts = _list_replaceable_parts(filesystem, prefix)
                obsolete_parts = [
                    name for name in old_parts if not Path(directory, name.name).exists()
                ]
                for name in (prefix / marker, *obsolete_parts):
                    with suppress(FileNotFoundError):
                        filesystem.delete_file(str(name))
                for name in uploads.values():
                    filesystem.move(str(name), str(prefix / name.name))
            finally:
                with suppress(OSError):
                    filesystem.delete_dir(str(staging))


@contextmanager
def _connect(url: Url, action: str) -> Iterator[fs.FileSystem]:
    # Without a region, Arrow asks AWS for the bucket's. It reads the other variables itself.
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    parameters = ({"region": region} if region else {}) | dict(url.parameters)
    address = replace(url, path="", parameters=parameters).reveal_credentials()
    try:
        yield fs.FileSystem.from_uri(address)[0]
    except (OSError, pa.ArrowException) as error:
        reason = " ".join(str(error).replace(address, str(url)).split())
        raise InputError(f"{url} cannot be {action}: {reason}") from None


def _get_object_path(url: Url) -> PurePosixPath:
    return PurePosixPath(f"{url.host}/{url.path}")


def _list_objects(filesystem: fs.FileSystem, prefix: str, recursive: bool) -> list[PurePosixPath]:
    selector = fs.FileSelector(prefix, allow_not_found=True, recursive=recursive)
    return [PurePosixPath(info.path) for info in filesystem.get_file_info(selector) if info.is_file]


def _list_replaceable_parts(
    filesystem: fs.FileSystem, prefix: PurePosixPath
) -> list[PurePosixPath]:
    """The Parquet objects at `prefix`. Raises InputError unless all are parts of lists."""
    names = _list_objects(filesystem, str(prefix), recursive=False)
    names = [name for name in names if name.suffix == ".parquet"]
    for name in names:
        if not ownership.PART_NAME.fullmatch(name.name):
            raise InputError(f"s3://{name} would be read with the lists. Write somewhere else.")
        _check_replaceable(filesystem, name)
    return names


def _check_replaceable(filesystem: fs.FileSystem, name: PurePosixPath) -> None:
    info = filesystem.get_file_info(str(name))
    if info.type == fs.FileType.NotFound:
        return
    if info.is_file:
        with filesystem.open_input_file(str(name)) as file:
            if not info.size or ownership.has_recommendation_columns(file, name.suffix):
                return
    raise InputError(f"s3://{name} exists, and ns4ar did not write it. Write somewhere else.")


def _copy_files(paths: Mapping, source: fs.FileSystem, target: fs.FileSystem) -> None:
    """Copies each key of `paths` in `source` to its value in `target`."""

    def copy_file(path: os.PathLike) -> None:
        fs.copy_files(
            str(path), str(paths[path]), source_filesystem=source, destination_filesystem=target
        )

    with ThreadPoolExecutor(_CONCURRENT_TRANSFERS) as pool:
        list(pool.map(copy_file, paths, buffersize=_CONCURRENT_TRANSFERS))
