"""Runs, an export and a Keras model that release 0.3.0 stored. Never regenerate them.

Each directory holds simulated inputs, what 0.3.0 stored, and under `expected/` what it returned.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns

FIXTURES = Path(__file__).parents[1] / "formats" / "3"
FINISHED_RUNS = ["item_table", "repeats", "noserve", "click_events"]
LEAK_WARNING = "leak the held-out clicks"


def load_run(name):
    return ns.Recommender.load(FIXTURES / name / "run")


def read_expected(name, query):
    return pd.read_csv(FIXTURES / name / "expected" / f"{query}.csv")


def assert_matches_expected(actual, name, query):
    pd.testing.assert_frame_equal(actual, read_expected(name, query), check_dtype=False, atol=1e-4)


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_returns_the_same_lists(name):
    model = load_run(name)
    histories = {"a": ["i1"], "b": ["i5", "i8", "i2"]}
    assert_matches_expected(model.recommend(k=3), name, "users")
    assert_matches_expected(model.recommend(histories=histories, k=3), name, "histories")
    fresh_clicks = model.recommend(["u1"], history=["i8", "i9"], k=3)
    assert_matches_expected(fresh_clicks, name, "fresh_clicks")
    assert_matches_expected(model.similar_items(["i1", "i5"], k=3), name, "similar")
    assert model.evaluate()["test"] == pytest.approx(model.metrics["test"])


def test_item_table_keeps_titles_categories_and_numbers():
    rules = {"where": ["price<30"], "max_per": {"category": 1}, "titles": True}
    actual = load_run("item_table").recommend(["u1", "u2"], k=3, **rules)
    assert_matches_expected(actual, "item_table", "rules")


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_update_returns_nearly_the_same_lists(name):
    actual = load_run(name).update(FIXTURES / name / "day.csv").recommend(k=3)
    expected = read_expected(name, "updated")
    assert set(actual["user"]) == set(expected["user"])
    # An update trains, so another CPU's rounding may swap items with close scores.
    assert len(actual.merge(expected, on=["user", "item"])) >= 0.9 * len(expected)


def test_interrupted_run_resumes_on_its_own_random_split(tmp_path, caplog):
    fixture = FIXTURES / "random_split"
    run = shutil.copytree(fixture / "interrupted", tmp_path / "run")
    model = ns.Recommender(config=run / "config.json").fit(fixture / "log.csv", run, resume=True)
    expected = json.loads((fixture / "expected" / "metrics.json").read_text())
    losses = [epoch["loss"] for epoch in model.metrics["history"]]
    assert losses[0] == expected["losses"][0]
    assert losses == pytest.approx(expected["losses"], rel=0.05)
    most_popular = model.metrics["baselines"]["test"]["most-popular"]
    assert most_popular == pytest.approx(expected["most_popular"])
    assert LEAK_WARNING in caplog.text and model.settings["split_version"] == 1
    assert ns.Recommender(config=run / "config.json").settings["split_version"] > 1


def test_comparison_keeps_its_random_split_for_new_rows(tmp_path, caplog):
    fixture = FIXTURES / "random_split"
    out = shutil.copytree(fixture / "comparison", tmp_path / "out")
    ns.compare(fixture / "log.csv", out, samplers=["uniform", "dns"], seeds=1, dim=4, epochs=2)
    before, after = (pd.read_csv(root / "results.csv") for root in (fixture / "comparison", out))
    assert len(before.merge(after)) == len(before)  # the seconds too, so nothing ran again
    assert set(after["sampler"]) - set(before["sampler"]) == {"dns"}
    rows = json.loads((out / "plan.json").read_text())["rows"].values()
    assert len(rows) == 2 and len({row["fingerprint"] for row in rows}) == 1
    assert LEAK_WARNING in caplog.text


def test_click_events_still_makes_every_other_event_an_impression(tmp_path):
    fixture = FIXTURES / "click_events"
    settings = load_run("click_events").settings
    assert settings["impression_events"] == "all"
    options = {"click_events": settings["click_events"], "dim": 4, "epochs": 2}
    out = shutil.copytree(fixture / "comparison", tmp_path / "comparison")
    ns.compare(fixture / "log.csv", out, samplers=["uniform"], seeds=1, **options)
    before, after = (pd.read_csv(root / "results.csv") for root in (fixture / "comparison", out))
    assert len(before.merge(after)) == len(before)

    out = shutil.copytree(fixture / "tuning", tmp_path / "tuning")
    ns.tune(fixture / "log.csv", out, 1, sampler="uniform", **options)
    before, after = (
        json.loads((root / "best.json").read_text()) for root in (fixture / "tuning", out)
    )
    assert after["fingerprint"] == before["fingerprint"]


def test_keras_model_loads_with_the_same_vectors():
    import keras

    import ns4ar_tf.training.model  # noqa: F401  (registers the classes with Keras)

    user_vectors, item_vectors = keras.saving.load_model(FIXTURES / "keras/model.keras").vectors()
    with np.load(FIXTURES / "keras" / "vectors.npz") as expected:
        np.testing.assert_allclose(user_vectors, expected["users"], atol=1e-6)
        np.testing.assert_allclose(item_vectors, expected["items"], atol=1e-6)


def test_export_loads_and_can_be_overwritten(tmp_path):
    import tensorflow as tf

    export = shutil.copytree(FIXTURES / "item_table" / "export", tmp_path / "export")
    expected = read_expected("item_table", "users").query("user == 'u1'")["item"].tolist()

    def recommend_from_export():
        return tf.saved_model.load(str(export))(["u1"], k=3)["item"].numpy().astype(str).tolist()

    assert recommend_from_export() == expected
    load_run("item_table").export(export, k=3, overwrite=True)
    assert recommend_from_export() == expected
