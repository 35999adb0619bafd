"""Training and testing on a simulated shop with dates."""

from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import ns4ar_tf as ns
from ns4ar_tf.runs.inputs import read_inputs
from ns4ar_tf.training.config import Config


def test_order_is_learned_and_new_ids_are_counted(unserved_model, past, future):
    metrics = unserved_model.metrics
    assert metrics["split"] == "global_time" and {"follows", "comes_next"} & set(metrics["blend"])
    assert metrics["test"]["recall@3"] > 1.5 * metrics["test_without_blend"]["recall@3"]
    assert set(metrics["baselines"]["test"]) == {"most-popular", "recent-popular", "item-knn"}
    pairs = future.drop_duplicates(["user", "item"]).merge(
        past[["user", "item"]].drop_duplicates(), how="left", indicator=True
    )
    targets = pairs[pairs["_merge"] == "left_only"]
    assert metrics["cut"]["test"]["new_users"] == (~targets["user"].isin(past["user"])).mean() > 0
    assert metrics["cut"]["test"]["new_items"] == (~targets["item"].isin(past["item"])).mean() > 0
    after_30, after_9 = (
        set(unserved_model.recommend(history=history, k=2)["item"])
        for history in (["i9", "i30"], ["i30", "i9"])
    )
    assert after_30 & {"i31", "i32"} and after_9 & {"i10", "i11"}


def test_events_after_the_split_date_do_not_change_the_model(
    make_recommender, unserved_model, split_date, past, future
):
    other_items = future.iloc[::2].assign(item=future["item"].iloc[::2].str.replace("i1", "a"))
    other_users = future.assign(
        user="0" + future["user"], time=future["time"] + pd.Timedelta(days=400)
    )
    model = make_recommender(test_from=split_date, serve=False)
    model.fit(pd.concat([past, other_items, other_users]))
    assert model.metrics["test"] != unserved_model.metrics["test"]
    assert model.metrics["valid"] == unserved_model.metrics["valid"]
    expected, actual = (m.serving_model.pipeline.retriever for m in (unserved_model, model))
    assert actual.weights == expected.weights
    for name, scorer in expected.signals.items():
        for field in fields(scorer):
            values = (getattr(each, field.name) for each in (actual.signals[name], scorer))
            np.testing.assert_equal(*(v.toarray() if sparse.issparse(v) else v for v in values))


def test_saved_model_knows_every_click_and_evaluate_takes_any_k(run_directory, past):
    model = ns.Recommender.load(run_directory)
    pair_count = len(past.drop_duplicates(["user", "item"]))
    assert model.serving_model.queries.learned_clicks.nnz == pair_count
    assert model.evaluate() == {part: model.metrics[part] for part in ("valid", "test")}
    tested_weights, saved_weights = model.metrics["blend"], model.metrics["saved_blend"]
    assert saved_weights == model.serving_model.pipeline.retriever.weights != tested_weights
    assert saved_weights.keys() == tested_weights.keys()
    assert model.evaluate([1000])["test"]["recall@1000"] > 0.9


def test_repeated_purchases_are_listed_and_scored(make_recommender, compute_recall, past, future):
    past, future = (
        pd.concat([events, events.assign(item="s" + events["user"].str[-1])])
        for events in (past, future)
    )
    model = make_recommender(repeats=True).fit(past)
    assert "s7" in set(model.recommend(["u7"], 3)["item"])
    assert "buy-again" in model.metrics["baselines"]["test"]
    expected = compute_recall(model, past, future, repeats=True)
    assert model.evaluate(data=future)["test"]["recall@3"] == pytest.approx(expected)


def test_last_click_is_ranked_with_the_validation_click_in_the_history(
    make_recommender, interactions
):
    events = interactions.drop_duplicates(["user", "item"])
    model = make_recommender(split="last", serve=False, signals="follows").fit(events)
    queries = model.serving_model.queries
    assert queries.history.clicks.nnz == len(events) - events["user"].nunique()
    assert queries.history.clicks.nnz > queries.learned_clicks.nnz
    assert model.metrics["test"]["recall@3"] > 0.8 * model.metrics["valid"]["recall@3"] > 0.5


class NextIds(ns.Signal):
    """A plug-in signal with the rule that generated the clicks."""

    def fit(self):
        item_count = self.data.n_items
        steps = sparse.eye_array(item_count, k=1) + sparse.eye_array(item_count, k=2)
        return ns.ItemToItem(steps, places=np.ones(1))


def test_plug_in_signal_ranks_explains_exports_and_is_a_baseline(
    make_recommender, interactions, tmp_path
):
    import tensorflow as tf

    name = f"{__name__}.NextIds"
    make_recommender(signals=[NextIds], split="last").fit(interactions, tmp_path / "run")
    model = ns.Recommender.load(tmp_path / "run")
    assert model.metrics["blend"][name] > 1
    assert model.metrics["baselines"]["test"][name]["recall@3"] > 0.8
    lists = model.recommend(["u1"], 2)
    explanation = model.explain("u1", lists["item"][0])
    assert next(iter(explanation.signals)) == name
    assert sum(explanation.signals.values()) == pytest.approx(lists["score"][0], rel=1e-4)
    assert explanation.clicks[name].sum() == pytest.approx(explanation.signals[name], rel=1e-4)
    model.export(tmp_path / "export")
    exported_lists = tf.saved_model.load(str(tmp_path / "export"))(["u1"], 2)
    np.testing.assert_allclose(exported_lists["score"], lists["score"], 1e-4)
    settings = {"samplers": ["uniform"], "seeds": 1, "signals": [NextIds], "epochs": 3, "dim": 8}
    assert name in set(ns.compare(interactions, tmp_path / "study", **settings)["sampler"])


def test_item_features_ignore_future_items_and_change_the_fingerprint(
    interactions, future, split_date
):
    table = pd.DataFrame(
        {"item": [f"i{n}" for n in range(60)], "tags": np.resize(["a|b", "a", "c|a"], 60)}
    )
    config = Config.of({"test_from": split_date})
    extended = pd.concat([interactions, future.assign(item="new" + future["item"])])
    first, second = (read_inputs(each, config, table).split for each in (interactions, extended))
    np.testing.assert_array_equal(first.train.features.toarray(), second.train.features.toarray())
    reversed_table = table.assign(tags=table["tags"].to_numpy()[::-1])
    assert read_inputs(interactions, config, reversed_table).split.fingerprint != first.fingerprint
