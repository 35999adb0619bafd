"""Writes outputs. A command replaces or deletes only this package's files, and never an input.

Every output directory has one commit protocol. The new files and their manifest are written to a
staging directory, and one rename to `COMMIT_DIRECTORY` commits them. They are then hard-linked to
their final names, and `COMMIT_DIRECTORY` is deleted. If the process is killed after the rename, the
next holder of the lock completes the installation.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar, Self

from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import migrations, ownership, storage
from ns4ar_tf.persistence.manifest import MANIFEST_FILE, Manifest, compute_digest

COMMIT_DIRECTORY = ".ns4ar-committed"
PENDING_DIRECTORY = ".ns4ar-next"  # for the progress of work that will replace the files
VERSIONS_DIRECTORY = ".ns4ar-versions"  # for earlier versions of the files
_LOCK_FILE = ".lock"

type Inputs = Iterable[str | Path | None]


def check_replaceable(
    path: Path, inputs: Inputs = (), is_managed: Callable[[Path], bool] = ownership.has_signature
) -> None:
    """Raise InputError if writing `path` would lose an input or a user's file.

    Args:
        path: The file that is about to be written.
        inputs: The files that the command reads, with None for one that was not given.
        is_managed: Returns whether this package wrote an existing file.
    """
    check_directory(path.parent)
    if not os.path.lexists(path):
        return
    if path.is_file():
        input_paths = (storage.expand_path(name) for name in inputs if name)
        if any(input_path.exists() and input_path.samefile(path) for input_path in input_paths):
            raise InputError(f"{path} is an input of this command. Write somewhere else.")
        if not path.stat().st_size or is_managed(path):
            return
    raise InputError(
        f"{path} is in the way: ns4ar did not write it, or it has been changed. "
        "Move it, or write somewhere else."
    )


def check_directory(path: Path) -> None:
    """Raise InputError unless `path` is a directory or can be created as one."""
    existing = next(ancestor for ancestor in (path, *path.parents) if os.path.lexists(ancestor))
    if not existing.is_dir():
        raise InputError(f"{existing} is not a directory. Name a directory for the results.")


@contextmanager
def replace_output_file(
    out: str | Path, inputs: Inputs, is_managed: Callable[[Path], bool]
) -> Iterator[Path]:
    """`storage.write_atomically` for a file that the user names. It writes through a symlink.

    Args:
        out: The file. It is checked on entry, and again before it is replaced.
        inputs: The files that the command reads.
        is_managed: Returns whether this command wrote an existing file.
    """
    path, inputs = storage.expand_path(out), list(inputs)
    check_replaceable(path, inputs, is_managed)
    with storage.write_atomically(path.resolve()) as temporary_path:
        yield temporary_path
        check_replaceable(path, inputs, is_managed)


def find_logs(directory: Path) -> list[Path]:
    """Return this package's TensorBoard event files in `directory`."""
    return list(filter(ownership.has_signature, directory.glob("events.out.tfevents.*")))


def remove_logs(directory: Path) -> None:
    """Delete this package's TensorBoard event files from `directory`."""
    for path in find_logs(directory):
        path.unlink()


class OutputDirectory:
    """The directory of a run, an export, a comparison or a search.

    Args:
        out: The directory, which need not exist.
        names: The files that will be written, relative to it.
    """

    replaceable_inputs: ClassVar[tuple[str, ...]] = ()

    def __init__(self, out: str | Path, names: Iterable[str]) -> None:
        self.path = storage.expand_path(out)
        self._names = list(names)
        self._inputs: list[str | Path | None] = []

    @contextmanager
    def lock(self) -> Iterator[Self]:
        """Exclude other writers, recover from a killed one, and check that `names` are writable."""
        with _acquire_lock(self.path):
            self._recover()
            self._check_replaceable(self._names)
            yield self

    def protect(self, inputs: Inputs) -> None:
        """Raise InputError, now or at the commit, if one of `inputs` would be replaced."""
        self._inputs += inputs
        self._check_replaceable(self._names)

    @contextmanager
    def commit_files(
        self, marker: str | None = None, *, remove: list[str] | None = None
    ) -> Iterator[Path]:
        """Yield a staging directory, whose files are committed if the block succeeds.

        Args:
            marker: The file that shows that the others are complete. It is installed last.
            remove: The files to delete before the installation; the block may extend the list.
                By default, `marker`.
        """
        with _make_staging_directory(self.path) as staging:
            yield staging
            installed = sorted(_list_files(staging), key=lambda name: (name == marker, name))
            removed = remove or ([marker] if marker else [])
            self._check_replaceable(installed + removed)
            digests = Manifest.read(self.path).digests
            digests = {name: digests[name] for name in digests if name not in removed}
            for name in filter(_is_visible, installed):
                has_signature = ownership.has_signature(staging / name)  # then no digest is read
                digests[name] = [] if has_signature else [compute_digest(staging / name)]
            manifest = Manifest(digests, removed, installed)
            manifest.write(staging)
            staging.rename(self.path / COMMIT_DIRECTORY)
        self._install(manifest)

    def _check_replaceable(self, names: Iterable[str], commit: Manifest | None = None) -> None:
        """`commit` is a partly installed one, whose files are also this package's."""
        digests = Manifest.read(self.path).digests

        def is_managed(path: Path) -> bool:
            name = path.relative_to(self.path).as_posix()
            if ownership.has_signature(path):
                return True
            if name not in digests and ownership.is_unlisted_output(path):
                return True
            expected = digests.get(name, []) + (commit.digests.get(name, []) if commit else [])
            return bool(expected) and compute_digest(path) in expected

        for name in filter(_is_visible, names):
            inputs = () if name in self.replaceable_inputs else self._inputs
            check_replaceable(self.path / name, inputs, is_managed)

    def _recover(self) -> None:
        for path in self.path.glob(f"{storage.TEMPORARY_PREFIX}*"):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.suffix == ".npz":  # recommendations and plots are written without the lock
                path.unlink()
        if (commit_directory := self.path / COMMIT_DIRECTORY).exists():
            if not (commit_directory / MANIFEST_FILE).exists():
                removed, installed = migrations.describe_commit(_list_files(commit_directory))
                digests = Manifest.read(self.path).digests
                Manifest(digests, removed, installed).write(commit_directory)
            manifest = Manifest.read(commit_directory)
            self._check_replaceable(manifest.installed + manifest.removed, manifest)
            self._install(manifest)

    def _install(self, manifest: Manifest) -> None:
        """Apply the commit in `COMMIT_DIRECTORY`. Every step is idempotent."""
        commit_directory = self.path / COMMIT_DIRECTORY
        with _make_staging_directory(self.path) as scratch:
            for name in manifest.removed:
                with suppress(FileNotFoundError):
                    shutil.move(self.path / name, storage.make_temporary_path(scratch))
            for name in (*manifest.installed, MANIFEST_FILE):
                link = storage.make_temporary_path(scratch)
                storage.link_or_copy(commit_directory / name, link)
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(link, self.path / name)  # a subdirectory may be on another file system
            commit_directory.rename(scratch / COMMIT_DIRECTORY)


@contextmanager
def lock_output_directory(
    out: str | Path, names: Iterable[str], inputs: Inputs = ()
) -> Iterator[OutputDirectory]:
    """Lock a directory, and raise InputError at once if a file cannot be replaced.

    Args:
        out: The directory, which need not exist.
        names: The files that will be written, relative to it.
        inputs: The files that the command reads.
    """
    with OutputDirectory(out, names).lock() as directory:
        directory.protect(inputs)
        yield directory


@contextmanager
def _acquire_lock(directory: Path) -> Iterator[None]:
    """The operating system holds the lock, so a killed process releases it."""
    import filelock

    lock_path = directory / _LOCK_FILE
    check_replaceable(lock_path)
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another process is writing to {directory}. Choose another directory."
        ) from None
    try:
        yield
    finally:
        if is_new and list(directory.iterdir()) == [lock_path]:  # nothing was written
            with suppress(OSError):
                lock_path.unlink()
                directory.rmdir()
        lock.release()


@contextmanager
def _make_staging_directory(directory: Path) -> Iterator[Path]:
    staging = storage.make_temporary_path(directory)
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _is_visible(name: str) -> bool:
    """Whether `name` is outside the hidden directories, all of whose files are this package's."""
    return name.partition("/")[0] not in (PENDING_DIRECTORY, VERSIONS_DIRECTORY)


def _list_files(directory: Path) -> list[str]:
    paths = (path for path in directory.rglob("*") if path.is_file())
    return [path.relative_to(directory).as_posix() for path in paths]
