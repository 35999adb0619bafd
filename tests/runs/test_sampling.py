"""Runs that train on a sample of the users, and serve all of them from their histories."""

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.cli.summary import format_run_summary
from ns4ar_tf.data import table
from ns4ar_tf.errors import InputError
from ns4ar_tf.runs import sampling
from ns4ar_tf.runs.inputs import read_inputs, read_split
from ns4ar_tf.training.config import Config

SAMPLE_SIZE = 60
SETTINGS = {"train_users": SAMPLE_SIZE, "epochs": 1, "signals": "follows,trend", "rerank": False}


def read_sample(log, **settings):
    return read_inputs(log, Config.of({"train_users": SAMPLE_SIZE} | settings))


@pytest.fixture(scope="module")
def log(past):
    """`past`, where a user outside the sample alone clicks the item "rare"."""
    user = min(set(past["user"]) - set(read_sample(past).split.user_ids))
    return pd.concat([past, past[past["user"] == user].tail(1).assign(item="rare")])


@pytest.fixture(scope="module")
def sampled_run(make_recommender, log, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sampled")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "BATCH_ROWS", 100)
        make_recommender(**SETTINGS).fit(log, directory)
    return directory


def test_the_sample_is_reported(sampled_run, log):
    metrics, user_count = ns.Recommender.load(sampled_run).metrics, log["user"].nunique()
    sampled_rows = log["user"].isin(read_sample(log).split.user_ids).sum()
    assert metrics["sample"] == {
        "users": SAMPLE_SIZE,
        "rows": sampled_rows,
        "all_users": user_count,
        "all_rows": len(log),
    }
    assert f"Trained on 60 of {user_count} users" in format_run_summary(metrics, "run")


def test_every_user_is_served_from_their_history(sampled_run, log):
    model = ns.Recommender.load(sampled_run)
    lists = model.recommend(k=5)
    assert set(lists["user"]) == set(log["user"])
    assert lists.merge(log, on=["user", "item"]).empty
    copies = model.recommend(histories=log.assign(user="new " + log["user"]), k=5)
    lists = lists.assign(user="new " + lists["user"]).merge(copies, on=["user", "rank"])
    assert len(lists) == len(copies) and lists["item_x"].equals(lists["item_y"])


def test_popularity_counts_every_user_at_the_scale_of_the_sample(sampled_run, log):
    model = ns.Recommender.load(sampled_run).serving_model
    counts = log.groupby("item")["user"].nunique()[model.items.ids].to_numpy()
    expected = np.log(np.maximum(counts * SAMPLE_SIZE / log["user"].nunique(), 0.5))
    assert model.pipeline.retriever.signals["popularity"].scores == pytest.approx(expected, 1e-5)


def test_an_item_that_the_sample_lacks_has_a_trend_and_can_be_recommended(sampled_run):
    model = ns.Recommender.load(sampled_run)
    (item,) = model.serving_model.items.get_indices(["rare"])
    assert model.serving_model.sampled_history.popularity[item] == 0
    assert model.serving_model.pipeline.retriever.signals["trend"].scores[item] > np.log(0.3) + 1e-3
    assert len(model.recommend(k=1, allow=["rare"])) == len(model.serving_model.users) - 1


def test_an_update_keeps_the_sample_and_adds_every_history(sampled_run, log, future):
    model = ns.Recommender.load(sampled_run)
    sampled_users = model.serving_model.sampled_users
    newcomers = future.assign(user="new " + future["user"])
    updated = model.update(pd.concat([future, newcomers])).serving_model
    assert np.array_equal(updated.sampled_users[:SAMPLE_SIZE], sampled_users)
    assert 0.25 < (len(updated.sampled_users) - SAMPLE_SIZE) / newcomers["user"].nunique() < 0.6
    everything = pd.concat([log, future, newcomers])
    assert len(updated.queries.history.table) == len(everything)
    lists = model.recommend(k=5)
    assert set(lists["user"]) == set(everything["user"])
    assert lists.merge(everything, on=["user", "item"]).empty


def test_the_sample_follows_the_split_seed_and_not_the_row_order(log):
    split = read_sample(log).split
    assert read_sample(log.sample(frac=1, random_state=0)).split.fingerprint == split.fingerprint
    assert set(read_sample(log, split_seed=1).split.user_ids) != set(split.user_ids)


def test_the_fingerprint_covers_the_rows_outside_the_sample(log):
    changed = log.assign(time=log["time"].mask(log["item"] == "rare", log["time"].min()))
    assert read_sample(changed).split.fingerprint != read_sample(log).split.fingerprint


def test_a_given_test_file_stays_out_of_the_histories(past, future, tmp_path):
    past.to_csv(tmp_path / "train.csv", index=False)
    future.to_csv(tmp_path / "test.csv", index=False)
    assert len(read_sample(tmp_path).population.table) == len(past)
    assert len(read_sample(tmp_path, serve=True).population.table) == len(past) + len(future)


def test_only_a_large_log_is_sampled_by_default_and_never_in_a_study(past, monkeypatch):
    user_count = past["user"].nunique()
    assert read_inputs(past, Config.of({})).population is None
    monkeypatch.setattr(sampling, "_MAX_TRAINING_ROWS", (len(past) + 25 * user_count) // 2)
    assert abs(len(read_inputs(past, Config.of({})).split.user_ids) - user_count / 2) < 1
    assert read_sample(past, train_users=0).population is None
    assert len(read_split(past, Config.of({}))[0].user_ids) == user_count
    with pytest.raises(InputError, match="applies only to train"):
        read_split(past, Config.of({"train_users": 10}))
