import logging
import sys
from dataclasses import replace

import numpy as np
import pytest

import ns4ar_tf as ns
from ns4ar_tf.persistence import model_files
from ns4ar_tf.ranking import approximate
from ns4ar_tf.ranking.item_index import ItemIndex


@pytest.fixture(scope="module")
def model(make_random_recommender):
    return make_random_recommender(n_users=300, n_items=3000)


@pytest.fixture
def low_thresholds(monkeypatch):
    monkeypatch.setattr(approximate, "MIN_USERS", 100)
    monkeypatch.setattr(approximate, "MIN_ITEMS", 100)
    monkeypatch.setattr(approximate, "_BATCH_SIZE", 200)


@pytest.fixture
def stored(model, low_thresholds, tmp_path):
    """The serving model with an index, after saving and loading."""
    model_files.write_model(tmp_path / "model.npz", model.serving_model.add_item_index(), "run")
    return model_files.read_model(tmp_path / "model.npz", None, memory_map=True)


def recommend_with_log(recommender, caplog, **options):
    """The lists, and whether an index was searched for them."""
    caplog.clear()
    with caplog.at_level(logging.INFO, "ns4ar_tf"):
        return recommender.recommend(**options), "The index keeps" in caplog.text


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"where": "price<5", "block": {"u1": ["i1", "i2"]}, "exclude_shown": True},
        {"max_per": "brand:2", "allow": {"u2": ["i4", "i5"]}},
    ],
)
def test_it_keeps_the_exact_lists_and_the_rules(model, rules, low_thresholds, caplog):
    actual, is_approximate = recommend_with_log(model, caplog, approximate=True, **rules)
    assert is_approximate
    expected = model.recommend(**rules)
    assert actual[["user", "rank"]].equals(expected[["user", "rank"]])
    both = actual.merge(expected, on=["user", "item"])
    assert len(both) >= 0.99 * len(expected)
    assert (both["score_x"] - both["score_y"]).abs().max() < 1e-3
    as_candidates = model.recommend(candidates=actual[["user", "item"]], **rules)
    assert len(as_candidates) == len(actual)  # so no rule objects to any of them


def test_a_small_request_is_exact(model):
    assert model.recommend("u1", approximate=True).equals(model.recommend("u1"))


def test_without_faiss_it_names_the_extra(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(ns.InputError, match=r"needs faiss.*\[approximate\]"):
        model.recommend("u1", approximate=True)


def test_only_a_stored_index_is_searched_by_default(model, stored, caplog, monkeypatch):
    monkeypatch.delattr(ItemIndex, "build")
    expected, is_approximate = recommend_with_log(model, caplog)
    assert not is_approximate
    recommender = type(model)(stored)
    actual, is_approximate = recommend_with_log(recommender, caplog)
    assert is_approximate
    assert len(actual.merge(expected, on=["user", "item"])) >= 0.99 * len(expected)
    assert not recommend_with_log(recommender, caplog, approximate=False)[1]
    assert not recommend_with_log(recommender, caplog, users="u1")[1]
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert recommender.recommend().equals(expected)
    assert stored.add_item_index().item_index is None


def test_a_stored_index_lists_no_removed_item(model, stored, caplog):
    removed = model.recommend()["item"].value_counts().index[:50].to_numpy(object)
    recommender = type(model)(replace(stored, removed_item_ids=removed))
    actual, is_approximate = recommend_with_log(recommender, caplog)
    expected = model.recommend(block=list(removed))
    assert is_approximate
    assert not actual["item"].isin(removed).any()
    assert len(actual.merge(expected, on=["user", "item"])) >= 0.99 * len(expected)


@pytest.mark.parametrize("fields", [{"format": 2}, {"content": np.zeros(64, np.uint8)}])
def test_an_unreadable_index_is_built_again(model, stored, caplog, fields):
    stored = replace(stored, item_index=replace(stored.item_index, **fields))
    assert not stored.item_index.is_readable()
    assert recommend_with_log(type(model)(stored), caplog)[1]


def test_an_update_builds_the_index_again_with_its_new_items(low_thresholds, monkeypatch):
    monkeypatch.setattr(approximate, "_MIN_OVERLAP", 0)
    log = ns.simulate(300, 400, clicks_per_user=10).to_frame()
    model = ns.Recommender(epochs=1, dim=8, blend=False, sampler="uniform").fit(log)
    item_count = model.serving_model.item_index._deserialize().ntotal
    assert item_count == len(model.serving_model.items)
    model.update(log.query("click == 1").head(3).assign(item="new"), force=True)
    assert model.serving_model.item_index._deserialize().ntotal == item_count + 1
