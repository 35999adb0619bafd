"""The search of `compare --grid`, and the budgets of a comparison."""

import json
from itertools import count
from types import SimpleNamespace

import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.study import cpu_time
from ns4ar_tf.study.grid_search import find_edge_settings, get_best_trial, make_axes, search_grid
from ns4ar_tf.study.plan import PlanSettings, Trial, make_rows
from ns4ar_tf.training.config import Config

AXES = {"a": [0, 1, 2, 3, 4], "b": [0, 1, 2]}


def search_pyramid(trial_count):
    def validate(point):
        return -abs(point["a"] - 3) - abs(point["b"] - 1)

    return search_grid(AXES, {"a": 1, "b": 1}, trial_count, validate)


def test_the_search_climbs_to_the_maximum_and_encloses_it():
    trials = search_pyramid(6)
    points = [tuple(trial.point.values()) for trial in trials]
    assert points == [(1, 1), (2, 1), (3, 1), (4, 1), (3, 2), (3, 0)]
    assert get_best_trial(trials).point == {"a": 3, "b": 1}


def test_more_trials_extend_the_search_until_the_grid_is_exhausted():
    trials = search_pyramid(99)
    assert trials[:6] == search_pyramid(6)
    assert len({tuple(trial.point.values()) for trial in trials}) == len(trials) == 15


@pytest.mark.parametrize(
    ("name", "values", "best_value", "is_at_edge"),
    [
        ("l2", [0.01, 0.1, 1.0], 0.1, False),
        ("l2", [0.01, 0.1, 1.0], 1.0, True),
        ("l2", [0.01, 0.1], 0.01, True),
        ("l2", [0.0, 0.1], 0.0, False),  # no lower value is valid
        ("hardest", [1, 2], 1, False),
        ("hardest", [1], 1, True),  # no higher value was tried
        ("hardest", [2, 4], 2, True),
    ],
)
def test_a_best_value_must_have_trials_on_both_sides(name, values, best_value, is_at_edge):
    trials = [Trial({name: value}, value == best_value) for value in values]
    assert find_edge_settings(trials, Config.of({"sampler": "dns_mn"})) == [name] * is_at_edge


def test_axes_hold_the_settings_that_affect_a_row_and_its_own_values():
    grid = {"l2": [1, 0.1], "half_rank": [8], "temperature": [0.2], "candidates": [8.0]}
    config = Config.of({"loss": "rank_bpr", "l2": 0.5, "half_rank": 2})
    assert make_axes(grid, config) == {"l2": [0.1, 0.5, 1], "half_rank": [2, 8]}


@pytest.mark.parametrize(
    ("plan", "settings", "message"),
    [
        ({"grid": {"l2": [1]}}, {}, "needs --trials"),
        ({"grid": {"l3": [1]}, "trials": 2}, {}, "'l2'"),
        ({"grid": {"dim": [8]}, "trials": 2}, {}, "No row can search dim"),
        ({"grid": {"l2": ["x"]}, "trials": 2}, {}, "valid number"),
        ({"grid": {"l2": [1]}, "sweep": {"l2": [2]}, "trials": 2}, {}, "both"),
        ({"cpu_limit": 0}, {}, "greater than 0"),
        ({"cpu_limit": 5}, {"search": True}, "one training"),
        ({"variants": {"dns": {"seeds": 0}}}, {}, "seeds"),
    ],
)
def test_an_invalid_budget_is_rejected(plan, settings, message):
    with pytest.raises(ns.InputError, match=message):
        make_rows(PlanSettings(data="x", samplers="dns", **plan), settings)


def test_the_timer_stops_only_the_first_training(monkeypatch):
    monkeypatch.setattr(cpu_time, "time", SimpleNamespace(process_time=count(100).__next__))
    timer, stops = cpu_time.CpuTimer(limit=2), []
    for logs in ({"valid/merit": 0.5}, {}):  # a refit has no validation
        timer.set_model(model := SimpleNamespace(stop_training=False))
        for batch in range(2):
            timer.on_train_batch_end(batch)
            stops.append(model.stop_training)
        timer.on_epoch_end(0, logs)
        timer.on_train_end()
    assert stops == [False, True, False, False] and timer.epoch_seconds == [3]


def test_a_comparison_searches_within_its_cpu_limit_and_resumes(
    log_file, tmp_path, ns4ar, monkeypatch
):
    (config := tmp_path / "plan-file.json").write_text('{"variants": {"dns": {"seeds": 1}}}')
    out = tmp_path / "out"
    arguments = ["compare", f"--data={log_file}", f"--out={out}", f"--config={config}"]
    arguments += ["--samplers=dns", "--encoders=mf", "--dim=4", "--grid=l2=0.5", "--trials=2"]
    table = ns4ar(*arguments, "--cpu_limit=0.001")
    assert "| CPU seconds | At the grid's edge |" in table and "| l2 |" in table
    search = pd.read_csv(out / "search.csv")
    assert search["l2"].tolist() == [0.0001, 0.5]
    (settings,) = json.loads((out / "settings.json").read_text()).values()
    assert search.query("chosen")["l2"].item() == settings["l2"]
    assert settings["l2"] == search["l2"][search["score"].idxmax()]
    diagnostics = pd.read_csv(out / "diagnostics.csv").query("sampler == 'dns'")
    assert diagnostics["best_epoch"].tolist() == [1] and (diagnostics["cpu_seconds"] > 0).all()

    monkeypatch.delattr(cpu_time, "run_stages")  # so that any further training fails
    assert ns4ar(*arguments, "--cpu_limit=0.001") == table
    # A wider grid reuses the trials. It varies `l2` first, so two trials leave `candidates` alone.
    assert "| l2, candidates |" in ns4ar(*arguments, "--cpu_limit=0.001", "--grid=candidates=8")
    assert pd.read_csv(out / "search.csv")["candidates"].tolist() == [20, 20]
    assert "cpu_limit was 0.001 and is now 9.0" in ns4ar(*arguments, "--cpu_limit=9", status=2)
