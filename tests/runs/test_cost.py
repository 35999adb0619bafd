"""A run spends time only where it adds accuracy, and keeps its time limit."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import ns4ar_tf as ns
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.evaluation.candidates import PipelineValidation
from ns4ar_tf.evaluation.metrics import EvaluationSet
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.runs.signal_weights import replace_failed_weights
from ns4ar_tf.runs.time_budget import TimeBudget
from ns4ar_tf.scorers.fold_in import extend_embeddings
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.signals.trainable.base import TrainedSignal
from ns4ar_tf.signals.trainable.graph import GraphSignal
from ns4ar_tf.utils.deadline import check_deadline


def test_the_gain_of_a_signal_is_its_mutual_information_with_the_click():
    # Two items are equally likely, and the signal names the clicked one for 3 users in 4.
    clicked, named = np.tile([[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1, 0]], 250)
    identity = np.eye(2, dtype=np.float32)
    queries = QueryBatch.from_interactions(
        Interactions.from_matrices(sparse.csr_array((2000, 2), dtype=np.float32))
    )
    validation = PipelineValidation.from_retriever(
        WeightedSumScorer.from_scorers(popularity=ns.PerItem(np.float32([1, 0]))),
        EvaluationSet.from_held_out(sparse.csr_array(identity[clicked]), queries),
        click_count=0,
    )
    signal = ns.Vectors(identity, identity[named])
    expected = np.log(2) + 0.75 * np.log(0.75) + 0.25 * np.log(0.25)
    assert validation.compute_gain(signal) == pytest.approx(expected, abs=1e-3)
    assert validation.add_signal(signal).compute_gain(signal) == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(
    ("gains", "click_count", "expected"),
    [
        ([0.011], 1000, True),  # twice this is below 0.025
        ([0.013], 1000, False),
        ([0.013, 0.018], 1000, True),
        ([0.02], 2_000_000, True),  # twice this is below 0.05
        ([0.05, 0.06, 0.062], 500_000, False),
        ([0.05, 0.06, 0.061], 500_000, True),
        ([0.05, 0.06, 0.061], 1000, False),
    ],
)
def test_training_stops_when_the_gain_is_too_low_or_levels_off(gains, click_count, expected):
    assert PipelineValidation(None, None, click_count).should_stop(gains) == expected


@pytest.mark.parametrize(("embedding_weight", "is_replaced"), [(1.0, True), (100.0, False)])
def test_weights_that_rank_far_below_the_graph_model_are_replaced(embedding_weight, is_replaced):
    # Each user's vector names their click, with a margin of 0.1 against popularity's 1.
    identity = np.eye(2, dtype=np.float32)
    queries = QueryBatch.from_interactions(
        Interactions.from_matrices(sparse.csr_array((2, 2), dtype=np.float32))
    )
    users = EvaluationSet.from_held_out(sparse.csr_array(identity), queries)
    signals = {
        "embeddings": ns.Vectors(identity, 0.1 * identity),
        "popularity": ns.PerItem(np.float32([1, 0])),
    }
    fitted, graph = {"embeddings": embedding_weight, "popularity": 1.0}, {"embeddings": 1.0}
    actual = replace_failed_weights(WeightedSumScorer(signals, fitted), graph, users, k=1)
    assert actual.weights == (graph if is_replaced else fitted)


def test_a_new_item_takes_the_direction_of_its_users_other_items():
    clicks = sparse.csr_array(np.float32([[1, 0, 1, 0], [0, 1, 0, 0]]))
    embeddings = ns.Vectors(np.float32([[2, 0], [0, 4]]), np.ones((1, 2), np.float32))
    extended = extend_embeddings(embeddings, Interactions.from_matrices(clicks))
    np.testing.assert_allclose(extended.items, [[2, 0], [0, 4], [3, 0], [0, 0]])
    assert extended.users is None


@pytest.fixture(scope="module")
def news():
    """For 40 days each of 700 users clicks one of the latest items, so only trends predict."""
    rng = np.random.default_rng(0)
    days = rng.uniform(0, 40, 9000)
    return pd.DataFrame(
        {
            "user": rng.integers(700, size=len(days)),
            "item": (days + rng.exponential(8, len(days))).astype(int),
            "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
        }
    )


def test_a_graph_model_without_a_gain_trains_once_and_still_covers_every_item(news, tmp_path):
    from ns4ar_tf.backend import keras

    epochs = []
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epochs.append(epoch))
    model = ns.Recommender(dim=8, rerank=False, exclude_signals="next_click")
    model.fit(news, tmp_path, callbacks=[callback])
    assert epochs == [0] and "embeddings" in model.metrics["unused_signals"]
    assert "test_without_blend" not in model.metrics

    latest = news.tail(50).assign(item=1000, time=news["time"].max() + pd.Timedelta(hours=1))
    model = ns.Recommender.load(tmp_path).update(latest)
    vectors = model.serving_model.pipeline.retriever.embeddings.items
    assert len(vectors) == news["item"].nunique() + 1 and vectors[-1].any()
    assert len(model.similar_items([1000], k=3)) == 3


@pytest.mark.parametrize(
    ("gain", "serve", "expected_stages"),
    [(0.03, True, ["serve"]), (0.06, True, ["refit", "serve"]), (0.03, False, ["refit"])],
)
def test_a_minor_model_is_trained_again_only_to_be_saved(
    news, gain, serve, expected_stages, monkeypatch
):
    stages = []

    def record_stage(signal, state, epoch_fraction, stage, label):
        stages.append(stage)
        vectors = (np.ones((count, 2), np.float32) for count in signal.data.shape[::-1])
        return TrainedSignal({"embeddings": ns.Vectors(*vectors)}, state)

    def fit_retriever(initial, *_):
        return replace(initial, weights=dict.fromkeys(initial.signals, 1.0))

    monkeypatch.setattr(PipelineValidation, "compute_gain", lambda *_: gain)
    monkeypatch.setattr("ns4ar_tf.runs.ensemble_trainer.fit_retriever", fit_retriever)
    monkeypatch.setattr(GraphSignal, "partial_fit", record_stage)
    settings = {"epochs": 1, "pipeline_stopping": True, "rerank": False, "search": False}
    ns.Recommender(dim=8, signals="trend", serve=serve, **settings).fit(news)
    assert stages == expected_stages


def test_a_run_without_neural_models_never_loads_tensorflow(news, tmp_path):
    news.to_csv(tmp_path / "log.csv", index=False)
    program = """
import sys, ns4ar_tf as ns
model = ns.Recommender(exclude_signals="embeddings,next_click", rerank=False).fit("log.csv", "run")
assert model.metrics["steps"] == 0 and len(model.similar_items(["20"], k=3)) == 3
assert model.explain("0", "20").describe() and "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"exclude_signals": "popularity"},
        {"exclude_signals": "embeddings", "blend": False},
        {"exclude_signals": "embedings"},
        {"time_limit": 0},
        {"train_users": 10, "serve": False},
        {"time_limit": "nan"},
    ],
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ns.InputError, match=r"exclude_signals|embeddings|time_limit|train_users"):
        ns.Recommender(**settings)


def test_an_expired_limit_leaves_the_trends_and_names_what_it_skipped(news):
    model = ns.Recommender(time_limit=1e-6).fit(news)
    assert {"affinity", "embeddings", "reranker"} <= set(model.metrics["skipped_for_time"])
    assert "trend" in model.metrics["saved_blend"] and len(model.recommend([0], k=3)) == 3


def test_an_expired_limit_ends_the_graph_model_in_its_first_epoch(news):
    metrics = ns.Recommender(time_limit=1e-6, blend=False, dim=8, serve=False).fit(news).metrics
    assert metrics["epochs"] == 1 and metrics["skipped_for_time"] == ["item-knn"]


def test_a_stage_leaves_time_for_its_refits(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])

    def spend(seconds):
        def run(timeout):
            clock[0] += seconds
            check_deadline()
            return timeout

        return run

    # 1.5 s are fixed and 20 s are for ranking. Each of 2 refits costs 1.2 times the fit.
    budget = TimeBudget(100, 0, refit_count=2)
    assert budget.run_stage("first", spend(10)) == pytest.approx(78.5 / 3.4)
    assert budget.available_seconds == pytest.approx(78.5 - 34)
    assert budget.run_stage("second", spend(14)) is None  # its timeout is 44.5 / 3.4
    assert budget.run_stage("third", spend(1), min_seconds=10) is None
    assert budget.skipped == ["second", "third"] and clock == [24]
    budget.keep_reservations([])
    assert budget.available_seconds == pytest.approx(78.5 - 24)
