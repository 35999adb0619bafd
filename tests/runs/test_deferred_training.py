"""Small updates of a large log, here with the size threshold lowered."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.runs.ensemble_trainer import EnsembleTrainer
from ns4ar_tf.runs.updates import deferred_training

SHOP = Path(__file__).parents[1] / "formats" / "3" / "item_table"  # 1,440 clicks


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(deferred_training, "MIN_CLICKS", 0)
    return ns.Recommender.load(SHOP / "run")


def make_clicks(users, items):
    return pd.DataFrame({"user": users, "item": items, "date": pd.Timestamp("2024-05-01")})


def get_scorer(model, name):
    return model.serving_model.pipeline.retriever.signals[name]


def test_few_clicks_move_their_users_as_session_events_do(model, tmp_path):
    before, serving = get_scorer(model, "embeddings"), model.serving_model
    item = np.flatnonzero(serving.clicked[[1]].toarray()[0] == 0)[0]
    queries = serving.queries[np.array([1, -1])]
    events = type(queries.history.table).from_pairs([0, 1], [item, item], [2e9, 2e9])
    expected = before.encode_queries(queries.add_session_events(events))
    popularity = get_scorer(model, "popularity").scores[item]

    model.update(make_clicks([serving.users.ids[1], "new"], serving.items.ids[item]), tmp_path)
    model = ns.Recommender.load(tmp_path)
    after = get_scorer(model, "embeddings")
    np.testing.assert_allclose(after.users[[1, -1]], expected, atol=1e-5)
    np.testing.assert_array_equal(after.users[2:-1], before.users[2:])
    np.testing.assert_array_equal(after.items, before.items)
    assert get_scorer(model, "popularity").scores[item] > popularity
    assert len(model.update(remove_users=["new"]).serving_model.users) == len(before.users)


def test_new_item_is_ranked_before_the_next_training(model):
    model.update(make_clicks(["u1", "u2"], "new"))
    assert get_scorer(model, "next_click").items[-1].any()
    assert "new" in set(model.recommend("u3", k=1000)["item"])


def test_training_starts_once_a_hundredth_of_the_clicks_is_new(model, monkeypatch):
    model.update(make_clicks(range(10), "i1")).update(make_clicks(range(4), "i2"))

    def stop_refit(_, ensemble, data, stage, label, epoch_fraction):
        raise RuntimeError(f"{epoch_fraction**2 * data.click_count:.1f} untrained clicks")

    monkeypatch.setattr(EnsembleTrainer, "refit", stop_refit)
    with pytest.raises(RuntimeError, match=r"^16\.0 untrained"):  # 10 + 4 + 2
        model.update(make_clicks(range(2), "i3"))
