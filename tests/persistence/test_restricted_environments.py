"""Read-only containers, ASCII consoles, resource limits and crowded working directories."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.regions import cache
from ns4ar_tf.utils import kernels

ROOT = Path(ns.__file__).parents[1]
IMPORT_MARKER_SOURCE = "open(__name__ + '.ran', 'w').close()\n"


def run_command(*arguments, env=None, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONSAFEPATH": ""} | (env or {})
    command = [sys.executable, "-m", "ns4ar_tf", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, check=False, **options)


def add_one(values):
    return values + 1


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("Cache.__init__", RuntimeError("no locator available")),
        ("IndexDataCacheFile.save", OSError(28, "No space left on device")),
        ("IndexDataCacheFile.load", PermissionError()),
    ],
)
def test_kernel_runs_without_its_cache(monkeypatch, tmp_path, step, error):
    failed_steps = []

    def raise_error(*_):
        failed_steps.append(step)
        raise error

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(f"numba.core.caching.{step}", raise_error)
    assert kernels.compile_kernel(add_one)(1) == 2 and failed_steps


def test_kernel_is_compiled_once(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    first, second = kernels.compile_kernel(add_one), kernels.compile_kernel(add_one)
    assert first(1) == second(1) == 2 and sum(second.stats.cache_hits.values()) == 1


def test_regions_are_built_without_their_cache(tmp_path, caplog):
    def write_table(append):
        append(np.full((1, 2), 7))
        return {"arrays": np.ones(1)}

    (tmp_path / "file").touch()
    table, arrays = cache.load_or_build(
        str(tmp_path / "file" / "cache"), {}, (1, 2), np.int32, write_table
    )
    assert table.tolist() == [[7, 7]] and list(arrays) == ["arrays"] and "not cached" in caplog.text


def test_full_disk_is_detected_before_the_regions_are_built(tmp_path, monkeypatch, caplog):
    builds = []

    def write_table(append):
        builds.append(append(np.full((1, 2), 7)))
        return {}

    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=7))  # it needs 8
    assert cache.load_or_build(str(tmp_path), {}, (1, 2), np.int32, write_table)[0].tolist() == [
        [7, 7]
    ]
    assert len(builds) == 1 and "No space" in caplog.text and not list(tmp_path.iterdir())


def test_ascii_console_gets_help_and_exact_ids(tmp_path):
    ascii_only = {"PYTHONIOENCODING": "ascii"}
    assert run_command("train", "--help", env=ascii_only).returncode == 0
    interactions = ns.simulate(users=40, items=30).to_frame().astype({"item": str})
    ns.Recommender(epochs=1, dim=4, blend=False, serve=False).fit(
        interactions.assign(item="γ" + interactions["item"]), tmp_path
    )
    output = run_command("recommend", f"--run={tmp_path}", "--k=1", env=ascii_only).stdout
    assert output.decode("utf-8").count(",γi") == 40


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize(("name", "gigabytes"), [("train", 4), ("tune", 2), ("compare", 3)])
def test_low_address_space_limit_gives_a_one_line_error(log_file, tmp_path, name, gigabytes):
    def limit_address_space():
        resource.setrlimit(resource.RLIMIT_AS, (gigabytes * 10**9,) * 2)

    process = run_command(
        name, f"--data={log_file}", f"--out={tmp_path}", preexec_fn=limit_address_space, text=True
    )
    assert process.returncode == 2 and "`ulimit -v` allows" in process.stderr.splitlines()[-1]


def test_working_directory_shadows_no_module(tmp_path):
    for name in ("random", "secrets", "pandas", "bottleneck"):  # pandas tries to import the last
        (tmp_path / f"{name}.py").write_text(IMPORT_MARKER_SOURCE)
    pd.DataFrame({"user": ["a"], "item": ["b"]}).to_csv(tmp_path / "log.csv", index=False)
    assert run_command("inspect", "--data=log.csv", cwd=tmp_path).returncode == 0
    assert not list(tmp_path.glob("*.ran"))


def test_only_a_flag_imports_from_the_working_directory(ns4ar, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("untrusted.py").write_text(IMPORT_MARKER_SOURCE)
    Path("my_helper.py").write_text("from ns4ar_tf.encoders.lightgcn import LightGCN")
    Path("my_encoder.py").write_text("from my_helper import LightGCN as Mine")
    arguments = ["train", "--data=absent.csv", "--out=run", "--config=untrusted.json"]
    for kind, name in [("sampler", "untrusted.json"), ("loss", "untrusted.X")]:
        Path("untrusted.json").write_text(json.dumps({kind: name}))
        for flags in ([], ["--encoder", "my_encoder.Mine"]):
            assert "named by a flag too" in ns4ar(*arguments, *flags, status=2)
    assert not Path("untrusted.ran").exists()
    assert "absent.csv" in ns4ar(*arguments[:-1], "--encoder", "my_encoder.Mine", status=2)
    assert "has no attribute 'X'" in ns4ar(*arguments, "--loss=untrusted.X", status=2)
    assert Path("untrusted.ran").exists() and str(tmp_path) not in sys.path
