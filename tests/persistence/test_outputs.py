"""Every command replaces only what the package wrote, and never its own input."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.persistence import outputs, ownership
from ns4ar_tf.persistence.manifest import Manifest
from ns4ar_tf.regions import cache

FORMATS = Path(__file__).parents[1] / "formats"
CONFLICTING_NAMES = {
    "train": ["config.json", "metrics.json", "model.npz", "checkpoint-train.npz", "tensorboard"],
    "compare": ["tables.tex", "tables.md", "report.html", "results.csv", "plan.json", "runs"],
    "tune": ["best.json", "trials.csv", "trials.log", ".lock"],
    "export": ["saved_model.pb", "variables/variables.index", "embeddings/users.tsv", "embeddings"],
}


def write_user_files(directory, *names):
    """Returns a function that tells whether the files are still unchanged."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text('{"format": 1, "by": "me"}')
    return lambda: all((directory / name).read_text().endswith('"me"}') for name in names)


@pytest.mark.parametrize(
    ("command", "name"),
    [(command, n) for command, names in CONFLICTING_NAMES.items() for n in names],
)
def test_conflicting_user_file_is_named_and_kept(ns4ar, run, log_file, tmp_path, command, name):
    is_kept = write_user_files(tmp_path, name)
    arguments = [
        f"--run={run}" if command == "export" else f"--data={log_file}",
        f"--out={tmp_path}",
    ]
    error = ns4ar(
        command, *arguments, *["--overwrite"] * (command in ("train", "export")), status=2
    )
    assert error.splitlines()[-1].startswith(f"error: {tmp_path / name} is") and is_kept()


def test_outputs_of_earlier_releases_are_recognized():
    paths = [path for path in FORMATS.glob("*/*/**/[!.]*") if path.is_file()]
    fixture_inputs = {"log.csv", "day.csv", "items.csv"}
    paths = [path for path in paths if path.name not in fixture_inputs]
    paths = [path for path in paths if path.parent.name not in ("expected", "keras")]
    assert len(paths) > 40 and [path for path in paths if not ownership.is_managed_file(path)] == []
    assert all(map(ownership.is_recommendations_file, FORMATS.glob("*/recommended.csv")))


def test_foreign_archive_is_not_managed(tmp_path):
    np.savez(tmp_path / "model.npz", header=np.arange(3))
    assert not ownership.is_managed_file(tmp_path / "model.npz")


@pytest.mark.parametrize("command", [["recommend"], ["similar", "--items=i1"]])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_recommendations_replace_only_recommendations(
    ns4ar, run, log_file, tmp_path, command, kind
):
    out = tmp_path / f"out.{kind}"
    arguments, read = [*command, f"--run={run}", f"--out={out}"], getattr(pd, f"read_{kind}")
    out.touch()
    for k in (1, 2):
        ns4ar(*arguments, f"--k={k}")
        assert read(out)["rank"].max() == k
    if kind == "csv":
        assert "is an input" in ns4ar(*arguments, f"--block_file={out}", status=2)
    for table in (read(out).assign(clicked=1), pd.read_csv(log_file)):
        getattr(table, f"to_{kind}")(out, index=False)
        assert f"{out} is in the way" in ns4ar(*arguments, status=2)
        assert list(read(out)) == list(table)
    assert list(tmp_path.iterdir()) == [out]


def test_symlink_is_written_through(ns4ar, run, tmp_path):
    (tmp_path / "latest.csv").symlink_to(tmp_path / "today.csv")
    (tmp_path / "today.csv").touch()
    ns4ar("recommend", f"--run={run}", f"--out={tmp_path / 'latest.csv'}")
    assert (tmp_path / "today.csv").read_text().startswith("user,rank")


def test_search_never_replaces_its_input(ns4ar, log_file, tmp_path):
    data = shutil.copy(log_file, tmp_path / "trials.csv")
    assert "trials.csv is" in ns4ar("tune", f"--data={data}", f"--out={tmp_path}", status=2)
    assert data.read_bytes() == log_file.read_bytes()
    best = shutil.copy(FORMATS / "2/tuning/best.json", tmp_path)
    with (
        pytest.raises(ns.InputError, match="is an input"),
        outputs.lock_output_directory(tmp_path, ["best.json"], [best]),
    ):
        pass


def test_run_may_share_the_directory_of_its_data(log_file, tmp_path):
    shutil.copy(log_file, tmp_path)
    model = ns.Recommender(sampler="uniform", epochs=1, dim=4, blend=False, serve=False)
    first = model.fit(tmp_path, tmp_path).metrics
    assert model.fit(tmp_path, tmp_path, resume=True).metrics == first


def test_user_file_among_the_logs_survives_training(log_file, tmp_path):
    is_kept = write_user_files(
        tmp_path, "tensorboard/train/events.out.tfevents.1", "checkpoint-x.npz"
    )
    for overwrite in (False, True):
        model = ns.Recommender(sampler="uniform", epochs=1, dim=4, blend=False, serve=False)
        model.fit(log_file, tmp_path, overwrite=overwrite)
    assert is_kept() and len(list(tmp_path.glob("tensorboard/train/*"))) == 2


def commit_text(directory, text, marker=None):
    names = ["table", "nested/table", "marker"]
    with (
        outputs.lock_output_directory(directory, names) as output,
        output.commit_files(marker) as staging,
    ):
        (staging / "nested").mkdir()
        for name in names:
            (staging / name).write_text(text)


def read_texts(directory):
    paths = [directory / name for name in ("table", "nested/table", "marker")]
    return {path.read_text() for path in paths if path.exists()}


def test_edited_output_is_not_replaced(tmp_path):
    is_kept = write_user_files(tmp_path, ".partial-x")
    commit_text(tmp_path, "first")
    commit_text(tmp_path, "second")
    (tmp_path / "table").write_text("second, with my notes")
    with pytest.raises(ns.InputError, match="has been changed"):
        commit_text(tmp_path, "third")
    assert is_kept() and ownership.is_managed_file(
        tmp_path / "table"
    )  # so it is never read as data


def test_next_writer_completes_a_killed_commit(tmp_path, record_snapshots):
    commit_text(tmp_path, "old", "marker")
    with record_snapshots(tmp_path) as snapshots:
        commit_text(tmp_path, "new", "marker")
    mixtures = [snapshot for snapshot in snapshots if len(read_texts(snapshot)) > 1]
    assert mixtures and not any((snapshot / "marker").exists() for snapshot in mixtures)

    edited = shutil.copytree(mixtures[0], tmp_path / "edited")
    is_kept = write_user_files(edited, "table")
    with pytest.raises(ns.InputError, match="has been changed"):
        commit_text(edited, "third")
    assert is_kept()
    for snapshot in snapshots:
        with outputs.lock_output_directory(snapshot, ["table", "nested/table", "marker"]):
            assert len(read_texts(snapshot)) == 1 and (snapshot / "marker").exists()


def test_manifest_cannot_name_a_file_outside_its_directory(tmp_path):
    is_kept = write_user_files(tmp_path, "outside")
    Manifest(removed=["../outside"]).write(tmp_path / "out" / outputs.COMMIT_DIRECTORY)
    with pytest.raises(ns.InputError, match="outside its directory"):
        commit_text(tmp_path / "out", "text")
    assert is_kept()


def test_export_keeps_user_files_in_its_directory(tmp_path):
    export = shutil.copytree(FORMATS / "3/item_table/export", tmp_path / "export")
    (export / ".ns4ar-files.json").unlink()  # release 0.2.0 wrote no manifest
    is_kept = write_user_files(
        export, "assets/logo.svg", "variables/env.json", "embeddings/glove.txt"
    )
    model = ns.Recommender.load(FORMATS / "3/click_events/run")
    with pytest.raises(ns.InputError, match="--overwrite"):
        model.export(export)
    model.export(export, overwrite=True)
    assert is_kept() and len(pd.read_parquet(export / "embeddings/users.parquet")) == 80


@pytest.mark.parametrize("kind", ["png", "pdf", "svg"])
def test_plot_replaces_only_a_plot(ns4ar, tmp_path, kind):
    (tmp_path / "log.csv").write_text("user,item\nann,a\nbob,a\nbob,b\n")
    plot = tmp_path / f"plot.{kind}"
    arguments = ["regions", f"--data={tmp_path / 'log.csv'}", "--user=ann", f"--plot={plot}"]
    is_kept = write_user_files(tmp_path, plot.name)
    assert "is in the way" in ns4ar(*arguments, status=2) and is_kept()
    plot.unlink()
    ns4ar(*arguments)
    assert ownership.is_plot_file(plot)


def test_cache_evicts_only_its_own_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1)
    is_kept = write_user_files(
        tmp_path, "queues-mine.bin", "queues-mine.npz", ".partial-1-queues-a.bin"
    )

    def write_table(append):
        append(np.zeros((2, 2)))
        return {}

    for key in (1, 2):
        cache.load_or_build(str(tmp_path), {"key": key}, (2, 2), np.int32, write_table)
    assert is_kept() and len(list(tmp_path.iterdir())) == 3 + 2


def test_tilde_is_the_home_directory_in_every_path(ns4ar, log_file, tmp_path, monkeypatch):
    home, working_directory = tmp_path / "home", tmp_path / "cwd"
    for directory in (home, working_directory):
        directory.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(working_directory)
    shutil.copy(log_file, home / "log.csv")
    (home / "small.json").write_text('{"epochs": 1, "dim": 4, "signals": "popularity"}')
    (home / "users.txt").write_text("u1\n")
    common_flags = "--data=~/log.csv --config=~/small.json --cache_dir=~/cache"
    for arguments in (
        f"train {common_flags} --out=~/run",
        "train --data=~/log.csv --config=~/run/config.json --out=~/run --resume",
        "recommend --run=~/run --users_file=~/users.txt --out=~/lists.csv",
        f"compare {common_flags} --out=~/study --samplers=uniform --seeds=1",
        f"tune {common_flags} --out=~/search --trials=1 --sampler=uniform",
    ):
        ns4ar(*arguments.split())
    ns.Recommender.load("~/run").save("~/copy")
    expected = {"run", "cache", "lists.csv", "study", "search", "copy"}
    assert expected < {path.name for path in home.iterdir()} and not list(
        working_directory.iterdir()
    )
