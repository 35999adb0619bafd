"""Trainable signals, on simulated users who click items in a cycle."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import ns4ar_tf as ns
from examples.gru import GRU
from ns4ar_tf.backend import keras, tf
from ns4ar_tf.data import split
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.signals import SIGNALS
from ns4ar_tf.signals.trainable.sequence_model import SequenceEncoder
from ns4ar_tf.signals.trainable.warm_start import WarmStartState
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.options import TrainingOptions
from ns4ar_tf.training.trainer import build

ITEM_COUNT, DIM = 60, 8
GRU_PATH = "examples.gru.GRU"


def make_cyclic_interactions(user_count=150):
    """User u clicks 4 to 25 items in a row, from item u on."""
    rows = [
        (f"u{user}", f"i{(user + step) % ITEM_COUNT}", step)
        for user in range(user_count)
        for step in range(4 + user % 22)
    ]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


@pytest.fixture(scope="module")
def data():
    return split(ns.load(make_cyclic_interactions())).train


def make_signal(name, data, **settings):
    config = Config.of({"dim": DIM} | settings).resolve_for_data(data)
    return SIGNALS.load(name)(name, data, config, TrainingOptions())


def make_random_weights(signal):
    rng = np.random.default_rng(0)
    shapes = [
        (signal.data.n_items, DIM),
        *(p.shape for p in signal.make_parameters(DIM, rng).values()),
    ]
    if signal.features is not None:
        shapes.append((signal.features.shape[1], DIM))
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def add_random_features(data, feature_count):
    rng = np.random.default_rng(feature_count)
    features = sparse.csr_array(rng.random((data.n_items, feature_count), np.float32))
    return replace(data, features=features)


@pytest.mark.parametrize("name", ["next_click", GRU_PATH])
@pytest.mark.parametrize("has_features", [False, True])
def test_the_keras_and_numpy_forms_of_a_sequence_signal_agree(name, has_features, data):
    signal = make_signal(name, add_random_features(data, 3) if has_features else data)
    weights = make_random_weights(signal)
    sequences = np.full((data.n_users, 20), -1, np.int32)
    for user in range(data.n_users):
        latest = data.events.items[data.events.users == user][::-1][:20]
        sequences[user, : len(latest)] = latest
    assert (sequences[:, -1] >= 0).any() and (sequences[:, -1] < 0).any()

    queries, items = SequenceEncoder(signal, weights)(tf.constant(sequences))
    scorer = signal.convert_to_scorer(weights)
    actual = scorer.encode_queries(QueryBatch.from_interactions(data))
    np.testing.assert_allclose(scorer.items, items, atol=1e-5)
    np.testing.assert_allclose(actual * signal.model_config.loss.temperature, queries, atol=1e-5)


def test_the_keras_and_numpy_forms_of_the_graph_signal_agree(data):
    signal = make_signal("embeddings", data)
    initial_weights = build(data, signal.config)[0].encoder.get_weights()
    state = WarmStartState.from_weights(initial_weights, epochs=1)
    trained = signal.partial_fit(state, 1, "update", "Update")
    users, items = build(data, signal.config, start_from=trained.state.weights)[0].vectors()
    embeddings, popularity = trained.scorers.values()
    queries = embeddings.encode_queries(QueryBatch.from_interactions(data))
    actual = queries @ embeddings.items.T + popularity.scores
    np.testing.assert_allclose(actual, users @ items.T, atol=1e-4)


def test_the_gru_example_equals_the_keras_layer():
    rng = np.random.default_rng(0)
    shapes = {name: p.shape for name, p in GRU.make_parameters(None, DIM, rng).items()}
    parameters = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    mask = np.float32([[1, 1, 1], [1, 0, 0]])
    vectors = rng.standard_normal((2, 3, DIM), np.float32) * mask[:, :, None]

    layer = keras.layers.GRU(DIM, go_backwards=True)
    layer.build(vectors.shape)
    signs = np.repeat([-1, 1], DIM)  # Keras's update gate weighs the old state
    gates, bias = parameters["gate_kernel"] * signs, parameters["gate_bias"] * signs
    layer.set_weights(
        [
            np.hstack([gates[:DIM], parameters["input_kernel"]]),
            np.hstack([gates[DIM:], parameters["recurrent_kernel"]]),
            np.stack([np.pad(bias, (0, DIM)), np.zeros(3 * DIM)]),
        ]
    )
    expected = np.vstack([layer(vectors[:1]), layer(vectors[1:, :1])])
    actual = GRU.encode_sequences(np, parameters, vectors, mask)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["next_click", GRU_PATH])
def test_remapping_adds_a_feature_table_and_keeps_the_other_weights(name, data):
    weights = make_random_weights(make_signal(name, data))
    signal = make_signal(name, add_random_features(data, 5))
    state = signal.remap_features(WarmStartState.from_weights(weights, 1), None)
    np.testing.assert_equal(state.weights, [*weights, np.zeros((5, DIM))])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("gru")


@pytest.fixture(scope="module")
def model(directory):
    settings = {"encoder": "mf", "dim": 16, "epochs": 4, "serve": False, "refit": False}
    recommender = ns.Recommender(signals=GRU_PATH, cutoffs=1, **settings)
    return recommender.fit(make_cyclic_interactions(), directory)


def test_a_custom_signal_learns_the_order_of_clicks(model):
    assert model.metrics["blend"][GRU_PATH] > 0
    assert model.recommend(history=["i30", "i31", "i10", "i11"], k=1)["item"].item() == "i12"
    assert model.recommend(history=["i10", "i11", "i30", "i31"], k=1)["item"].item() == "i32"


def test_a_custom_signal_is_served_without_tensorflow(model, directory):
    program = (
        "import sys, ns4ar_tf as ns; "
        "print(ns.Recommender.load(sys.argv[1]).recommend(k=3).to_csv(), end=''); "
        "assert 'tensorflow' not in sys.modules"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    output = subprocess.check_output(
        [sys.executable, "-c", program, directory], env=environment, text=True
    )
    assert output == model.recommend(k=3).to_csv()


def test_loading_names_a_missing_signal_class(model, directory, monkeypatch):
    monkeypatch.delattr("examples.gru.GRU")
    with pytest.raises(ns.InputError, match=r"Cannot import the signal 'examples\.gru\.GRU'"):
        ns.Recommender.load(directory)


def test_a_custom_signal_is_updated(model, directory):
    rows = [(f"new{u}", item, t) for u in range(40) for t, item in enumerate(["i5", "i6", "new"])]
    updated = ns.Recommender.load(directory).update(
        pd.DataFrame(rows, columns=["user", "item", "time"])
    )
    assert "new" in updated.recommend(history=["i5", "i6"], k=2)["item"].tolist()


def test_a_custom_signal_is_exported(model, tmp_path):
    model.export(tmp_path)
    exported = tf.saved_model.load(str(tmp_path))
    histories = [["i30", "i10", "i11"], [f"i{item}" for item in range(25)]]  # padded, truncated
    actual = exported.for_histories(tf.ragged.constant(histories).to_tensor(), 5)
    for history, scores in zip(histories, actual["scores"], strict=True):
        expected = model.recommend(history=history, k=5)["score"]
        np.testing.assert_allclose(scores, expected, atol=1e-4)
    expected = model.recommend("u7", k=5)["score"]
    np.testing.assert_allclose(exported.for_users(["u7"], 5)["scores"][0], expected, atol=1e-4)


def test_a_custom_signal_has_a_share_in_an_explanation(model):
    best = model.recommend("u7", k=1).iloc[0]
    assert GRU_PATH in str(model.explain("u7", best["item"]))
