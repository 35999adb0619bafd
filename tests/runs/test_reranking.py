"""A run with event types and a trained reranker, from the log to the export."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.backend import tf
from ns4ar_tf.data import SplitSettings, load, split
from ns4ar_tf.data.splitters.by_date import make_earlier_windows
from ns4ar_tf.ranking.features import fit_features
from ns4ar_tf.ranking.reranker import NeuralReranker
from ns4ar_tf.runs.reranking import refit_features

USER_COUNT, ITEM_COUNT, WEEK_COUNT = 800, 200, 10
START_DATE = pd.Timestamp("2024-01-01")


def simulate_shop():
    """Each week, a user views one item once and another twice, and buys the first 14 days later.

    So the best score is not monotonic in the age or in the number of views.
    """
    rng, rows = np.random.default_rng(0), []
    for user in range(USER_COUNT):
        items = rng.permutation(ITEM_COUNT)[: 2 * WEEK_COUNT + 4].reshape(-1, 2)
        for week, (bought_item, other_item) in enumerate(items, start=-2):
            day = 7 * week + user % 7
            views = [(bought_item, day), (other_item, day), (other_item, day + 1)]
            rows += [(user, item, "view", view_day) for item, view_day in views]
            rows.append((user, bought_item, "buy", day + 14))
    log = pd.DataFrame(rows, columns=["user", "item", "event", "day"]).query("0 <= day < 70")
    times = START_DATE + pd.to_timedelta(log.pop("day"), unit="D")
    return log.assign(
        user="u" + log["user"].astype(str), item="i" + log["item"].astype(str), time=times
    )


@pytest.fixture(scope="module")
def shop_log():
    return simulate_shop()


@pytest.fixture(scope="module")
def shop_run(make_recommender, shop_log, tmp_path_factory):
    """Trained without the log's last week."""
    directory = tmp_path_factory.mktemp("shop")
    model = make_recommender(
        click_events="buy",
        horizon="7d",
        signals="event_history,event_recency",
        rerank=True,
        cutoffs=1,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ns4ar_tf.training.reranker._MAX_EPOCHS", 3)
        return model.fit(shop_log[shop_log["time"] < "2024-03-04"], directory), directory


def compute_hit_rate(model, purchases):
    top_items = model.recommend(purchases["user"].tolist(), k=1)["item"].to_numpy()
    return (top_items == purchases["item"].to_numpy()).mean()


def test_the_reranker_is_selected_and_predicts_a_later_week(shop_run, shop_log):
    model, _ = shop_run
    report = model.metrics["reranker"]
    assert report["tested"] and report["saved"]
    assert report["valid"]["neural"] > report["valid"]["linear"]
    purchases = shop_log.query("event == 'buy' and time >= '2024-03-04'")
    assert compute_hit_rate(model, purchases) > 0.8


def test_a_stored_reranker_ranks_explains_and_exports_alike(shop_run, tmp_path):
    model, directory = shop_run
    loaded, expected = ns.Recommender.load(directory), model.recommend("u3", k=5)
    pd.testing.assert_frame_equal(loaded.recommend("u3", k=5), expected)
    explanation = loaded.explain("u3", expected["item"][0])
    assert explanation.score == pytest.approx(expected["score"][0], abs=1e-4)
    loaded.export(tmp_path)
    exported = tf.saved_model.load(str(tmp_path))(["u3"], 5)
    assert exported["item"].numpy().astype(str).tolist() == expected["item"].tolist()


def test_update_moves_the_rerankers_features_to_the_new_week(shop_run, shop_log):
    model = ns.Recommender.load(shop_run[1])
    model.update(shop_log[shop_log["time"] >= "2024-03-04"])
    views = shop_log[shop_log["event"] == "view"]
    single_views = views.drop_duplicates(["user", "item"], keep=False)
    next_purchases = single_views.query("'2024-02-26' <= time < '2024-03-04'")
    assert len(next_purchases) == USER_COUNT
    assert compute_hit_rate(model, next_purchases) > 0.8


def test_an_earlier_window_holds_the_clicks_that_follow_its_past():
    log = pd.DataFrame({"user": "a", "item": range(100), "time": range(100)})
    result = split(load(log), SplitSettings(split="global_time"))  # trains on times 0 to 79
    windows = [
        (int(past.events.times.max()), sorted(result.item_ids[clicks.indices].astype(int)))
        for past, clicks in make_earlier_windows(result.train, horizon=10)
    ]
    assert windows == [(end, [*range(end + 1, end + 11)]) for end in (48, 55, 62, 69)]


def test_a_category_feature_keeps_its_column_when_another_column_is_gone():
    data = split(load(pd.DataFrame({"user": "a", "item": range(10)}))).train
    brands, departments = np.arange(10, dtype=np.int32) // 5, np.arange(10, dtype=np.int32) % 2
    features = fit_features(replace(data, categories={"brand": brands, "dept": departments}), None)
    reranker = NeuralReranker(features, [*features], 0)
    refitted = refit_features(reranker, replace(data, categories={"dept": departments})).features
    np.testing.assert_array_equal(refitted["category(dept)_count_distinct"].groups, departments)
    assert not refitted["category(brand)_count_distinct"].scores.any()
