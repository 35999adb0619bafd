"""A run's directory during training: where checkpoints and logs go, and which work is resumed.

A first run trains at the top level. A replacement trains in the pending directory, so the finished
run stays intact until the commit.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import outputs, storage
from ns4ar_tf.persistence.run_directory import (
    CONFIG,
    METRICS,
    RunWriter,
    get_run_version,
    locate_run,
)

_LOG_DIRECTORY = "tensorboard"
_STAGE_PATTERNS = ("train", "train-*", "refit", "refit-*", "serve", "serve-*")


class TrainingDirectory(RunWriter):
    """Within `lock`, call `find_resumable`, `start_training` and `commit_run` in this order.

    Args:
        out: The directory, which need not exist.
        resume: Whether to resume its work, if that is what the command asks for.
        overwrite: Whether a finished run, or other work, may be replaced.
        is_chief: False for the other workers of a cluster, which only read.
    """

    def __init__(
        self,
        out: str | Path,
        *,
        resume: bool = False,
        overwrite: bool = False,
        is_chief: bool = True,
    ) -> None:
        super().__init__(out)
        self.is_finished = False  # whether `find_resumable` found the requested run complete
        self._resume, self._overwrite, self._is_chief = resume, overwrite, is_chief
        self._pending_directory = self.path / outputs.PENDING_DIRECTORY
        self._resumed_directory: Path | None = None
        self._started_directory: Path | None = None

    @contextmanager
    def lock(self) -> Iterator[Self]:
        if not self._is_chief:
            yield self
            return
        with super().lock():
            self.check_overwrite(self._overwrite or self._resume)
            outputs.check_directory(self.path / _LOG_DIRECTORY)
            if not get_run_version(self.path):
                for pattern in _STAGE_PATTERNS:
                    for checkpoint in self.path.glob(f"checkpoint-{pattern}.npz"):
                        outputs.check_replaceable(checkpoint)
            elif self._overwrite:
                # Lets --resume alone continue a replacement that was killed while reading its data.
                self._pending_directory.mkdir(exist_ok=True)
            try:
                yield self
            except InputError:
                self._undo_empty_start()
                raise
            self._undo_empty_start()

    def find_resumable[T](self, load_inputs: Callable[[Path], T]) -> T | None:
        """Return the result of `load_inputs` for the stored work to resume, if there is any.

        Args:
            load_inputs: Takes a stored CONFIG, and raises InputError if it describes other work.
        """
        if not self._resume:
            return None
        pending = self._pending_directory
        has_pending_work = (pending / CONFIG).exists()
        is_replacing = self._overwrite or (pending.exists() and not has_pending_work)
        location, version = locate_run(self.path)
        candidates = [pending] if has_pending_work and location == self.path else []
        if (location / CONFIG).exists() and not (version and is_replacing):
            candidates.append(location)
        errors = []
        for directory in candidates:
            try:
                inputs = load_inputs(directory / CONFIG)
            except InputError as error:
                errors.append(error)
            else:
                self._resumed_directory = directory
                self.is_finished = (directory / METRICS).exists()
                return inputs
        if errors and not is_replacing:
            raise InputError(f"{errors[0]} --overwrite starts a new run.")
        return None

    def start_training(self, config: Mapping[str, Any]) -> Path:
        """Return the directory for checkpoints and logs. New work stores its `config` there."""
        if self._resumed_directory:
            return self._resumed_directory
        directory = self._pending_directory if get_run_version(self.path) else self.path
        if self._is_chief:
            self._remove_progress(directory)
            storage.write_json(directory / CONFIG, config)
            self._started_directory = directory
        return directory

    def _stage_logs(self, staging: Path) -> list[str]:
        new_logs = self._pending_directory / _LOG_DIRECTORY
        if not new_logs.exists():
            return []
        shutil.copytree(new_logs, staging / _LOG_DIRECTORY)
        return [path.relative_to(self.path).as_posix() for path in _find_all_logs(self.path)]

    def _undo_empty_start(self) -> None:
        """Delete what a start without any checkpoint has written."""
        directory = self._started_directory
        if directory and not self.find_checkpoints(directory) and not get_run_version(directory):
            self._remove_progress(directory)
            (directory / CONFIG).unlink(missing_ok=True)
        if not (self._pending_directory / CONFIG).exists():
            shutil.rmtree(self._pending_directory, ignore_errors=True)

    def _remove_progress(self, directory: Path) -> None:
        checkpoints = [directory / name for name in self.find_checkpoints(directory)]
        for path in checkpoints + _find_all_logs(directory):
            path.unlink()


def _find_all_logs(directory: Path) -> list[Path]:
    stage_directories = directory.glob(f"{_LOG_DIRECTORY}/*/")
    return [path for stage in stage_directories for path in outputs.find_logs(stage)]
