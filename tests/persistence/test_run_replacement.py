"""A run that is being replaced stays intact, for readers and after a kill at any instant."""

import os
import pickle
import shutil
import threading
from itertools import combinations
from pathlib import Path

import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.persistence import archives
from ns4ar_tf.persistence.run_directory import (
    CONFIG,
    HELD_OUT,
    METRICS,
    MODEL,
    WEIGHTS,
    RunWriter,
    get_run_version,
    open_run,
    write_run,
)
from ns4ar_tf.persistence.training_directory import TrainingDirectory

FIXTURES = Path(__file__).parents[1] / "formats" / "3"
RUN_FILES = (CONFIG, METRICS, MODEL, HELD_OUT, WEIGHTS)
SMALL_SETTINGS = {"sampler": "uniform", "epochs": 2, "dim": 4, "blend": False, "serve": False}


def commit_run(directory, number, has_weights=False):
    """Commit a run whose every file holds `number`."""
    config = {"format": 1, "data": "d", "fingerprint": "f", "sampler": "s", "number": number}
    with (
        RunWriter(directory).lock() as writer,
        writer.commit_run() as staging,
        write_run(staging, config, {"format": 1, "number": number}) as run_id,
    ):
        for name in (MODEL, HELD_OUT, *[WEIGHTS] * has_weights):
            archives.write_archive(staging / name, 1, {"number": number}, run_id)


def read_numbers(stored):
    contents = [archives.read_archive(file, 1)[1] for file in stored.archives.values()]
    return {content["number"] for content in (stored.config, stored.metrics, *contents)}


def list_names(directory):
    return {path.name for path in directory.iterdir()} - {".lock", ".ns4ar-files.json"}


def save_fixture(name, directory):
    ns.Recommender.load(FIXTURES / name / "run").save(directory, overwrite=True)
    return directory


@pytest.mark.parametrize("has_links", [True, False])
def test_kill_at_any_step_leaves_one_complete_run(tmp_path, record_snapshots, has_links):
    directory = tmp_path / "run"
    commit_run(directory, 1, has_weights=True)
    with record_snapshots(directory, has_links) as snapshots:
        commit_run(directory, 2)

    numbers = [read_numbers(open_run(snapshot)) for snapshot in snapshots]
    assert numbers == [{1}] * numbers.count({1}) + [{2}] * numbers.count({2})
    assert min(numbers.count({1}), numbers.count({2})) >= 5
    for snapshot, (number,) in zip(snapshots, numbers, strict=True):
        assert {CONFIG, METRICS, MODEL, HELD_OUT} <= list_names(snapshot)
        with RunWriter(snapshot).lock():
            assert list_names(snapshot) == set(RUN_FILES if number == 1 else RUN_FILES[:-1])
        assert read_numbers(open_run(snapshot)) == {number}


def test_commit_that_release_0_3_left_uninstalled_is_completed(tmp_path):
    directory = shutil.copytree(FIXTURES / "noserve" / "run", tmp_path / "run")
    shutil.copytree(FIXTURES / "repeats" / "run", directory / ".ns4ar-committed")
    (directory / ".ns4ar-next").mkdir()
    assert ns.Recommender.load(directory).settings["repeats"]
    with RunWriter(directory).lock():
        assert list_names(directory) == set(RUN_FILES)
    assert ns.Recommender.load(directory).settings["repeats"]


def test_concurrent_reader_gets_no_mixture_and_no_error(tmp_path):
    commit_run(tmp_path, 0)
    writer = threading.Thread(
        target=lambda: [commit_run(tmp_path, number, number % 2) for number in range(1, 60)]
    )
    writer.start()
    observed = []
    while writer.is_alive():
        observed.append(read_numbers(open_run(tmp_path)))
    assert {len(numbers) for numbers in observed} == {1} and len(set().union(*observed)) > 5
    assert read_numbers(open_run(tmp_path)) == {59}


def test_open_files_outlive_a_replacement_that_changes_the_version(tmp_path):
    assert get_run_version(tmp_path) is None
    commit_run(tmp_path, 1)
    stored = open_run(tmp_path)
    assert stored.version == get_run_version(tmp_path)
    assert stored.metrics == {"format": 1, "number": 1}
    commit_run(tmp_path, 2)
    assert stored.version != get_run_version(tmp_path)
    assert read_numbers(stored) == read_numbers(pickle.loads(pickle.dumps(stored))) == {1}


@pytest.mark.parametrize("is_old_release", [False, True])
def test_partly_copied_run_never_loads(tmp_path, is_old_release):
    old = FIXTURES / "noserve" / "run"
    old = old if is_old_release else save_fixture("noserve", tmp_path / "old")
    new = save_fixture("repeats", tmp_path / "new")
    for count in range(1, len(RUN_FILES)):
        for names in combinations(RUN_FILES, count):
            mixture = shutil.copytree(old, tmp_path / "".join(names))
            for name in names:
                shutil.copy(new / name, mixture)
            with pytest.raises(ns.InputError, match="from different runs"):
                ns.Recommender.load(mixture)


def test_run_copied_without_its_manifest_loads_and_can_be_replaced(tmp_path):
    served = save_fixture("noserve", tmp_path / "served")
    new = save_fixture("repeats", tmp_path / "new")
    versions = {get_run_version(served)}
    for name in RUN_FILES:
        shutil.copy2(new / name, served)
        versions.add(get_run_version(served))
    assert len(versions) == 1 + len(RUN_FILES)  # so a service looks again after each file
    assert ns.Recommender.load(served).settings["repeats"]
    assert not ns.Recommender.load(save_fixture("noserve", served)).settings["repeats"]


def test_overwriting_in_place_gives_an_error_and_never_wrong_lists(tmp_path):
    served = save_fixture("noserve", tmp_path / "served")
    mapped, in_memory = (ns.Recommender.load(served, memory_map=flag) for flag in (True, False))
    expected = in_memory.recommend(k=3)
    for name in (MODEL, HELD_OUT):
        (served / name).write_bytes(b"truncated")
    pd.testing.assert_frame_equal(in_memory.recommend(k=3), expected)
    for call in (mapped.recommend, in_memory.evaluate):
        with pytest.raises(ns.InputError, match="modified in place"):
            call()


@pytest.mark.parametrize("overwrite", [False, True])
def test_update_of_a_stale_model_is_refused(tmp_path, overwrite):
    directory = save_fixture("repeats", tmp_path / "run")
    first, stale = (ns.Recommender.load(directory) for _ in range(2))
    stale.save(tmp_path / "backup")
    known_events = FIXTURES / "repeats" / "log.csv"  # an update without new events trains nothing
    for _ in range(2):
        first.update(known_events, directory, overwrite=overwrite)
    version = get_run_version(directory)
    with pytest.raises(ns.InputError, match="replaced after it was loaded"):
        stale.update(known_events, directory, overwrite=overwrite)
    assert get_run_version(directory) == version


def test_update_replaces_an_unrelated_run_only_with_overwrite(tmp_path):
    directory = save_fixture("noserve", tmp_path)
    model = ns.Recommender.load(FIXTURES / "repeats" / "run")
    with pytest.raises(ns.InputError, match="--overwrite"):
        model.update(FIXTURES / "repeats" / "log.csv", directory)
    model.update(FIXTURES / "repeats" / "log.csv", directory, overwrite=True)
    assert ns.Recommender.load(directory).settings["repeats"]


def make_interrupting_callback():
    from ns4ar_tf.backend import keras

    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)


def test_interrupted_replacement_keeps_the_old_run_and_resumes(run, log_file, tmp_path, caplog):
    directory = shutil.copytree(run, tmp_path / "run")
    user_files = ["tensorboard/train/events.out.tfevents.1", "tensorboard/a.txt"]
    user_files += ["checkpoint-x.npz", ".partial-x", "checkpoint-train.npz"]
    for name in user_files:
        (directory / name).write_text("mine")
    old_metrics = ns.Recommender.load(directory).metrics
    options = {"overwrite": True, "callbacks": [make_interrupting_callback()]}
    with pytest.raises(KeyboardInterrupt):
        ns.Recommender(**SMALL_SETTINGS).fit(log_file, directory, **options)
    assert ns.Recommender.load(directory).metrics == old_metrics
    with pytest.raises(ns.InputError, match="dim was 4 and is now 8"):
        ns.Recommender(**SMALL_SETTINGS | {"dim": 8}).fit(log_file, directory, resume=True)

    results = []
    for overwrite in (False, True):
        copy = shutil.copytree(directory, tmp_path / str(overwrite))
        caplog.clear()
        with caplog.at_level("INFO", "ns4ar_tf"):
            ns.Recommender(**SMALL_SETTINGS).fit(log_file, copy, resume=True, overwrite=overwrite)
        assert "Resuming after epoch 1" in caplog.text
        loaded = ns.Recommender.load(copy)
        results.append((loaded.settings["dim"], loaded.metrics["test"]))
        added_names = {".ns4ar-versions", *(name.partition("/")[0] for name in user_files)}
        assert list_names(copy) == list_names(run) | added_names
        assert all((copy / name).read_text() == "mine" for name in user_files)
        (log,) = set((copy / "tensorboard/train").iterdir()) - {copy / user_files[0]}
        assert b"uniform" in log.read_bytes()
    assert results[0] == results[1] and results[0][0] == 4


def test_replacement_interrupted_while_reading_its_data_resumes(log_file, tmp_path):
    directory = save_fixture("repeats", tmp_path)
    with pytest.raises(KeyboardInterrupt), TrainingDirectory(directory, overwrite=True).lock():
        raise KeyboardInterrupt
    model = ns.Recommender(**SMALL_SETTINGS).fit(log_file, directory, resume=True)
    assert model.settings["sampler"] == "uniform" and not model.settings["repeats"]


def test_invalid_setting_leaves_the_directory_unchanged(log_file, tmp_path):
    directory = save_fixture("repeats", tmp_path / "run")
    version = get_run_version(directory)
    for out in (directory, tmp_path / "new"):
        with pytest.raises(ns.InputError, match="fanout"):
            ns.Recommender(sampler="srns", fanout=2).fit(log_file, out, overwrite=True)
    assert list_names(directory) == set(RUN_FILES) and not (tmp_path / "new").exists()
    assert get_run_version(directory) == version


def test_full_disk_while_saving_keeps_the_old_run(tmp_path, monkeypatch):
    commit_run(tmp_path, 1)
    expected_names = list_names(tmp_path)

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save_fixture("repeats", tmp_path)
    assert read_numbers(open_run(tmp_path)) == {1} and list_names(tmp_path) == expected_names


def test_loading_writes_nothing(tmp_path):
    saved = save_fixture("repeats", tmp_path / "saved")
    directory = shutil.copytree(saved, tmp_path / "run", ignore=shutil.ignore_patterns(".*"))
    modification_time = directory.stat().st_mtime_ns
    directory.chmod(0o555)
    assert len(ns.Recommender.load(directory).recommend(["u1"], k=2)) == 2
    assert directory.stat().st_mtime_ns == modification_time
