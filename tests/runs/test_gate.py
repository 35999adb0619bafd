"""The gate, on a simulated shop with 200 events a day."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import CLICK, IMPRESSION, InteractionTable, concatenate_tables
from ns4ar_tf.runs.updates import history
from ns4ar_tf.runs.updates.gate import check_events

SHOP = Path(__file__).parents[1] / "formats" / "3" / "item_table"
FIRST_DAY, DAY_COUNT, SHAPE = 19_000, 40, (1000, 400)
END_TIME = (FIRST_DAY + DAY_COUNT) * 86_400 - 1


def make_day(day=DAY_COUNT, count=200, **columns):
    """Half clicks and half impressions, by the first half of the users on that of the items."""
    rng = np.random.default_rng(day)
    users, items = (rng.integers(size // 2, size=count) for size in SHAPE)
    table = InteractionTable.from_pairs(
        users, items, (FIRST_DAY + day + rng.random(count)) * 86_400
    )
    columns = {"event_types": [CLICK, IMPRESSION]} | columns
    return replace(table, **{name: np.resize(cells, count) for name, cells in columns.items()})


@pytest.fixture(scope="module")
def before():
    return Interactions(concatenate_tables(list(map(make_day, range(DAY_COUNT)))).sort(), SHAPE)


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        (make_day(count=1001), "1,001 new events a day, and the run's recent days had at most 200"),
        (concatenate_tables([make_day(day) for day in range(6)]), "1,200 new events a day"),
        (make_day(users=range(500, 1000)), "100.0% of its new events are by new users"),
        (make_day(items=range(200, 400)), "100.0% of its new events are on new items"),
        (make_day(users=[1, 1, 2, 3]), "50.0% of its new events are by one user"),
        (make_day(items=[1, 1, 2, 3]), "50.0% of its new events are on one item"),
        (make_day(event_types=CLICK), "100.0% of its new events are clicks"),
        (make_day(event_types=IMPRESSION), "100.0% of its new events are not clicks"),
    ],
)
def test_abnormal_events_are_rejected_for_one_reason(before, events, reason):
    (violation,) = check_events(events, before, END_TIME, [])["violations"]
    assert reason in violation


@pytest.mark.parametrize(
    "events",
    [
        make_day(count=0),
        make_day(count=1000),
        make_day(count=5, users=999),
        concatenate_tables([make_day(DAY_COUNT + day) for day in range(14)]),
    ],
)
def test_normal_events_pass(before, events):
    report = check_events(events, before, END_TIME, [])
    assert not report["violations"] and bool(report["warnings"]) == (len(events) == 5)


def test_run_without_dates_is_compared_with_its_updates_that_were_not_undone(before):
    undated = replace(before, table=replace(before.table, timestamps=None))
    flood, metrics = make_day(count=5000), {}

    def is_rejected():
        return bool(
            check_events(flood, undated, None, history.get_update_figures(metrics))["violations"]
        )

    for version, events in enumerate([make_day()] * 3 + [flood], 2):
        assert is_rejected() == (events is flood)
        metrics = history.add_entry(
            metrics, "update", version, gate=check_events(events, undated, None, [])
        )
    assert not is_rejected()
    metrics = history.add_entry(metrics, "rollback", 4, undone_version=5)
    assert is_rejected()


def test_command_stops_with_status_3_unless_forced(tmp_path, capsys, ns4ar, monkeypatch):
    from ns4ar_tf.cli.main import main

    monkeypatch.setattr("ns4ar_tf.runs.updates.update.learn_events", lambda run, *_: run)
    run = shutil.copytree(SHOP / "run", tmp_path / "run")
    flood = pd.DataFrame({"user": range(900), "item": "i1", "date": "2024-05-01"})
    flood.to_csv(tmp_path / "flood.csv", index=False)
    arguments = ["update", f"--run={run}", f"--data={tmp_path / 'flood.csv'}", "--json"]
    assert main(arguments) == 3
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout)["status"] == "rejected" and "900 new events a day" in stderr
    assert (run / "metrics.json").read_bytes() == (SHOP / "run" / "metrics.json").read_bytes()
    with pytest.raises(ns.UpdateRejectedError, match="--force"):
        ns.Recommender.load(run).update(flood)

    report = json.loads(ns4ar(*arguments, "--force"))
    assert (report["status"], report["version"], report["added"]["users"]) == ("learned", 2, 900)
    (entry,) = ns.Recommender.load(run).metrics["updates"]
    assert entry["gate"] == report["gate"] and entry["gate"]["figures"]["events"] == 900
    repeated = ns4ar("update", f"--run={run}", f"--data={SHOP / 'log.csv'}", "--json")
    assert json.loads(repeated)["status"] == "amended"
