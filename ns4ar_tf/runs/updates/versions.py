"""Commits a run together with the versions that are kept for rollback, and rolls back.

Removals belong to the directory: they apply to every run that is written or kept there.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ns4ar_tf.data.removals import Removals
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import run_directory
from ns4ar_tf.persistence.run_directory import CONFIG, METRICS, RunWriter
from ns4ar_tf.runs.finished import FinishedRun
from ns4ar_tf.runs.updates import history
from ns4ar_tf.runs.updates.deletion import apply_removals
from ns4ar_tf.utils.progress import logger

VERSION_COUNT = 3  # with the current one


def commit_run(run: FinishedRun, directory: RunWriter, action: str = "save") -> FinishedRun:
    """Writes `run` to the locked `directory`, and returns it as it was stored.

    The run that was there is kept for rollback, unless `run` is the same version, amended.

    Args:
        run: If it does not descend from the run in `directory`, it continues that one's history.
        directory: Has the removals that apply.
        action: Names such a replacement in the history.
    """
    stored_version = run_directory.get_run_version(directory.path)
    is_successor = stored_version and stored_version == run.get_stored_version(directory.path)
    removals, metrics = (
        run_directory.read_removals(directory.path),
        directory.read_intact_json(METRICS),
    )
    if not is_successor:
        run = apply_removals(run, removals.merge(run.removals))
        if metrics:
            entries = history.add_entry(metrics, action, history.get_next_version(metrics))
            run = replace(run, metrics=run.metrics | entries)
    if stored_version is None:
        return _commit_versions(run, [], directory)
    kept = directory.find_kept_versions()
    if not (is_successor and history.get_version(metrics) == history.get_version(run.metrics)):
        kept.insert(0, directory.path)
    # An unfinished training may hold the users that this commit deletes.
    keep_pending = bool(is_successor) and removals.has_users_of(run.removals)
    return _commit_versions(run, kept[: VERSION_COUNT - 1], directory, keep_pending)


def roll_back_run(path: str | Path) -> None:
    """Replaces the run in the directory `path`, even a damaged one, by its previous version."""
    with RunWriter(path).lock() as directory:
        if not (kept := directory.find_kept_versions()):
            run_directory.open_run(directory.path)  # raises if it is not a run
            raise InputError(
                f"{directory.path} has no earlier version. A run keeps {VERSION_COUNT - 1}, from "
                "before its latest trainings and updates that learned events."
            )
        previous = FinishedRun.read(kept[0])
        previous = apply_removals(previous, run_directory.read_removals(directory.path))
        version = history.get_version(previous.metrics)
        metrics = directory.read_intact_json(METRICS)
        undone_version = history.get_version(metrics) if metrics else version + 1
        entries = history.add_entry(
            metrics or previous.metrics, "rollback", version, undone_version=undone_version
        )
        _commit_versions(replace(previous, metrics=previous.metrics | entries), kept[1:], directory)


def _commit_versions(
    run: FinishedRun, kept: Sequence[Path], directory: RunWriter, keep_pending: bool = False
) -> FinishedRun:
    """Commits `run`, and the runs in `kept`, latest first, as its earlier versions."""
    run = run.add_cache_dirs(directory.read_intact_json(CONFIG).get("cache_dirs", []))
    with directory.commit_run(keep_pending) as staging:
        run.write_files(staging)
        kept_count = 0
        for source in kept:
            target = run_directory.get_kept_version_path(staging, kept_count + 1)
            kept_count += _stage_version(source, target, run.removals)
    versions = {directory.path.resolve(): run_directory.get_run_version(directory.path)}
    return replace(run, stored_versions={**run.stored_versions, **versions})


def _stage_version(source: Path, target: Path, removals: Removals) -> bool:
    """Puts the run in `source` at `target` without the users of `removals`, if that is possible."""
    try:
        if run_directory.read_removals(source).has_users_of(removals):
            run_directory.link_run(source, target)
        else:
            apply_removals(FinishedRun.read(source), removals).write_files(target)
    except InputError as error:
        logger.warning("A version is not kept for rollback: %s", error)
        return False
    return True
