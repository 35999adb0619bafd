"""Reads and replaces a finished run. A reader always gets the files of exactly one run.

Readers prefer the commit directory while it exists, so they never see a partial installation.
Each file also holds its run's random id, which exposes a mixture that another program has made.
"""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from ns4ar_tf.data.removals import Removals
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import archives, migrations, model_files, outputs, ownership, storage
from ns4ar_tf.utils.progress import logger

CONFIG, METRICS = "config.json", "metrics.json"  # a run is finished if it has METRICS
MODEL, HELD_OUT, WEIGHTS = "model.npz", "held_out.npz", "weights.npz"
REMOVALS = "removals.npz"  # only if users or items were removed
METRICS_FORMAT = 2
_ARCHIVE_FORMATS = {
    MODEL: model_files.MODEL_FORMAT,
    HELD_OUT: model_files.HELD_OUT_FORMAT,
    WEIGHTS: model_files.WEIGHTS_FORMAT,
    REMOVALS: model_files.REMOVALS_FORMAT,
}
_RUN_FILES = (CONFIG, METRICS, *_ARCHIVE_FORMATS)

type RunVersion = tuple[storage.FileVersion | None, ...]  # of each of `_RUN_FILES`


@dataclass(frozen=True)
class StoredRun:
    """One finished run. Its `archives`, by name, stay readable after another run replaces it."""

    config: dict[str, Any]
    metrics: dict[str, Any]
    archives: Mapping[str, storage.OpenFile]
    version: RunVersion


def get_run_version(run: str | Path) -> RunVersion | None:
    """Return a value that changes with any file of the run in `run`. None if it is unfinished."""
    return locate_run(storage.expand_path(run))[1]


def locate_run(directory: Path) -> tuple[Path, RunVersion | None]:
    """Return the directory that holds the current files of the run, and `get_run_version`."""
    # In this order: once the commit directory is gone, the installation is complete.
    for location in (directory / outputs.COMMIT_DIRECTORY, directory):
        if _get_file_version(location / METRICS):
            return location, tuple(_get_file_version(location / name) for name in _RUN_FILES)
    return directory, None


def open_run(run: str | Path) -> StoredRun:
    """Open every file of the finished run in `run`. It takes no lock, and writes nothing."""
    directory = storage.expand_path(run)
    while True:
        location, version = locate_run(directory)
        if version is None:
            raise _make_unfinished_error(directory)
        try:
            stored = _open_files(location, directory, version)
        except InputError:
            if locate_run(directory) == (location, version):
                raise
        else:
            if locate_run(directory) == (location, version):
                return stored


def read_removals(directory: Path) -> Removals:
    """Return the removals of the run in `directory`, whose files may be damaged.

    If their own file is, the latest kept version's stand in. They have every removed user.
    """
    location = locate_run(directory)[0]
    expected_files = _read_intact_json(location / METRICS).get("run_files", ())
    if not ((location / REMOVALS).exists() or REMOVALS in expected_files):
        return Removals()
    for path in (location / REMOVALS, get_kept_version_path(location, 1) / REMOVALS):
        try:
            return model_files.read_removals(path)
        except InputError, FileNotFoundError:
            logger.warning("%s is missing or damaged. Repeat any removal of items.", path)
    raise InputError(
        f"{directory} has lost its {REMOVALS}, so removed users could come back. Restore that "
        "file, or train into another directory and repeat the removals."
    )


def get_kept_version_path(directory: Path, age: int) -> Path:
    """Return where the run in `directory` keeps the version that is `age` before its own."""
    return directory / outputs.VERSIONS_DIRECTORY / str(age)


def link_run(source: Path, target: Path) -> None:
    """Give the new directory `target` the files of the run in `source`, as hard links."""
    target.mkdir(parents=True)
    for name in _RUN_FILES:
        if (source / name).exists():
            storage.link_or_copy(source / name, target / name)


@contextmanager
def write_run(
    directory: Path, config: Mapping[str, Any], metrics: Mapping[str, Any]
) -> Iterator[str]:
    """Yield the run id for the archives that the block writes, and then add the JSON files.

    Args:
        directory: Within the staging directory of `RunWriter.commit_run`.
        config: The content of CONFIG.
        metrics: The content of METRICS.
    """
    run_id = secrets.token_hex(8)
    yield run_id
    storage.write_json(directory / CONFIG, {**config, "run_id": run_id})
    names = sorted(name for name in _RUN_FILES if (directory / name).exists())
    storage.write_json(directory / METRICS, {"run_files": names, "run_id": run_id, **metrics})


class RunWriter(outputs.OutputDirectory):
    """The directory `out` of a run."""

    replaceable_inputs = (CONFIG,)  # a run may be trained again from its own configuration

    def __init__(self, out: str | Path) -> None:
        super().__init__(out, _RUN_FILES)

    def check_overwrite(self, overwrite: bool) -> None:
        """Raise InputError if the directory holds a run, unless `overwrite`."""
        if (self.path / CONFIG).exists() and not overwrite:
            is_finished = get_run_version(self.path)
            state = "a finished run" if is_finished else "an unfinished run; --resume continues it"
            raise InputError(
                f"{self.path} holds {state}. Choose another directory, or pass --overwrite."
            )

    @contextmanager
    def commit_run(self, keep_pending: bool = False) -> Iterator[Path]:
        """Yield a staging directory for a run and its kept versions, and then commit them.

        An unfinished training that would replace the run is deleted, unless `keep_pending`.
        """
        obsolete = [outputs.VERSIONS_DIRECTORY, *self.find_checkpoints(self.path)]
        obsolete += [] if keep_pending else [outputs.PENDING_DIRECTORY]
        with self.commit_files(METRICS, remove=obsolete) as staging:
            yield staging
            obsolete += [name for name in _ARCHIVE_FORMATS if not (staging / name).exists()]
            obsolete += self._stage_logs(staging)

    def find_kept_versions(self) -> list[Path]:
        """Return the directories of the run's earlier versions, latest first."""
        paths = (get_kept_version_path(self.path, age) for age in count(1))
        return list(takewhile(Path.is_dir, paths))

    def read_intact_json(self, name: str) -> dict[str, Any]:
        """Return the run's JSON file `name`. A missing or damaged one, to be replaced, gives {}."""
        return _read_intact_json(self.path / name)

    def find_checkpoints(self, directory: Path) -> list[str]:
        """Return the names of this package's checkpoints in `directory`."""
        paths = directory.glob("checkpoint-*.npz")
        return [path.name for path in paths if ownership.has_signature(path)]

    def _stage_logs(self, staging: Path) -> list[str]:
        """Add the new run's logs to `staging`, and return the names of those that they replace."""
        return []


def _read_intact_json(path: Path) -> dict[str, Any]:
    try:
        return storage.read_json(path)
    except InputError:
        return {}


def _get_file_version(path: Path) -> storage.FileVersion | None:
    try:
        return storage.get_file_version(path.stat())
    except FileNotFoundError, NotADirectoryError:
        return None


def _open_files(location: Path, directory: Path, version: RunVersion) -> StoredRun:
    def open_file(name: str) -> storage.OpenFile:
        try:
            return storage.OpenFile(directory / name, (location / name).open("rb"))
        except FileNotFoundError:
            raise InputError(
                f"{directory} is damaged: it has no {name}. Restore it or train again."
            ) from None

    metrics = storage.read_json(open_file(METRICS))
    storage.check_version(directory / METRICS, metrics.get("format"), METRICS_FORMAT)
    metrics = migrations.migrate_metrics(metrics)
    names, run_id = metrics.pop("run_files"), metrics.pop("run_id")
    config = storage.read_json(open_file(CONFIG))
    files = {name: open_file(name) for name in _ARCHIVE_FORMATS if name in names}

    run_ids = {CONFIG: config.pop("run_id", None)}
    run_ids |= {name: archives.read_run_id(files[name], _ARCHIVE_FORMATS[name]) for name in files}
    for name, other_id in run_ids.items():
        if other_id != run_id:
            raise InputError(
                f"{directory} is damaged: its {name} and {METRICS} are from different runs. "
                "Copy all files of one run."
            )
    return StoredRun(config, metrics, files, version)


def _make_unfinished_error(directory: Path) -> InputError:
    if (directory / CONFIG).exists():
        return InputError(f"{directory} is unfinished. Repeat its train command with --resume.")
    return InputError(
        f"{directory} is not a run: it has no {CONFIG}. Name the --out of a training."
    )
