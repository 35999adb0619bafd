import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ns4ar_tf as ns
from ns4ar_tf.scorers.item_to_item import ItemToItem

ROOT = Path(__file__).parents[2]
CLIENT_SCRIPT = """
import json, sys
for name in ("ns4ar_tf", "tensorflow_recommenders", "tf_keras", "scipy", "pandas"):
    sys.modules[name] = None  # cannot be imported
import tensorflow as tf
model, users = tf.saved_model.load(sys.argv[1]), tf.constant(["u7", "u1", "u7"])
answers = [model(users, 3), model.signatures["serving_default"](users=users, k=tf.constant(10**6))]
lists = [{name: v.numpy().tolist() for name, v in answer.items()} for answer in answers]
print(json.dumps(lists, default=bytes.decode))
try:
    model(["nobody"])
except tf.errors.InvalidArgumentError as error:
    sys.exit("Unknown user" not in error.message)
sys.exit("an unknown user was served")
"""


@pytest.fixture(scope="module")
def export_directory(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    ns.Recommender.load(run).export(directory)
    return directory


def test_tensorflow_alone_answers_as_recommend_does(run, export_directory):
    responses = json.loads(
        subprocess.check_output([sys.executable, "-c", CLIENT_SCRIPT, export_directory])
    )
    for response, k in zip(responses, (3, 10**6), strict=True):
        expected = ns.Recommender.load(run).recommend(["u7", "u1", "u7"], k)
        actual = pd.DataFrame(response)[expected.columns]
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-4)


def test_the_default_signature_takes_a_plain_list_of_instances(run, export_directory):
    """Loads and feeds the SignatureDef as TensorFlow Serving does for {"instances": [...]}."""
    from ns4ar_tf.backend import tf

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(export_directory))

        def predict(name, **inputs):
            signature = meta_graph.signature_def[name]
            assert set(signature.inputs) == set(inputs)
            feeds = {signature.inputs[key].name: value for key, value in inputs.items()}
            outputs = session.run({k: v.name for k, v in signature.outputs.items()}, feeds)
            assert len({len(column) for column in outputs.values()}) == 1
            return [item.decode() for item in outputs["item"]]

        expected = ns.Recommender.load(run).recommend("u1")["item"].tolist()
        assert predict("serving_default", users=["u1"]) == expected
        assert predict("table", users=["u1"], k=3) == expected[:3]


def load_export(model, directory, **options):
    from ns4ar_tf.backend import tf

    model.export(directory, **options)
    return tf.saved_model.load(str(directory))


def decode_strings(tensor):
    return np.char.decode(tensor.numpy().astype(bytes), "utf-8").tolist()


def assert_row_equals(response, row, expected):
    count = int(response["count"][row])
    items, scores = decode_strings(response["items"][row]), response["scores"][row].numpy()
    assert set(items[count:]) <= {""} and not scores[count:].any()
    np.testing.assert_allclose(scores[:count], expected["score"], atol=2e-4)
    assert items[:3] == expected["item"].tolist()[:3] and set(items[:count]) == set(
        expected["item"]
    )


@pytest.mark.parametrize(("repeats", "has_timestamps"), [(False, False), (True, True)])
def test_every_scorer_and_the_reranker_give_the_pipelines_lists(
    make_reranked_recommender, repeats, has_timestamps, tmp_path
):
    from ns4ar_tf.backend import tf

    model = make_reranked_recommender(repeats, has_timestamps)
    fallback = "trending" if has_timestamps else "popular"
    served = load_export(model, tmp_path, k=4)
    users = [" 17850.0\u00a0", "e\u0301", *(f"u{index}" for index in range(10))]
    response = served.for_users([*users, "nobody"], 99)
    assert decode_strings(response["source"]) == ["user"] * 12 + [fallback]
    assert (response["count"][0] == 30) == repeats
    for row, user in enumerate(users):
        assert_row_equals(response, row, model.recommend(user, 99))

    histories = [["i4"], ["i1", "gone", "i2", "i1", "7.0", "i9", "i3", "i8"], ["i2", "i1"]]
    response = served.for_histories(tf.ragged.constant(histories).to_tensor(), 99)
    rows = served.signatures["histories"](tf.constant([*map("\n".join, histories), "", "gone"]))
    assert decode_strings(rows["source"]) == ["history"] * 3 + [fallback] * 2
    for row, history in enumerate(histories):
        assert_row_equals(response, row, model.recommend(history=history, k=99))
        assert_row_equals(rows, row, model.recommend(history=history, k=4))

    histories = [["i4"], ["i1", "i2", "i5", "gone", "i1", "i2", "i3", "i3", "i6"], ["i2"]]
    events = [["View "], ["view", "buy", "0", "buy", "view", "buy", "impression", "buy", "view"]]
    events.append(["impression"])
    padded = (tf.ragged.constant(lists).to_tensor() for lists in (histories, events))
    response = served.for_events(*padded, 99)
    rows = served.signatures["events"](
        history=tf.constant(list(map("\n".join, histories))),
        history_events=tf.constant(list(map("\n".join, events))),
    )
    assert decode_strings(rows["source"]) == ["history", "history", fallback]
    for row, (history, labels) in enumerate(zip(histories, events, strict=True)):
        expected = model.recommend(history=history, history_events=labels, k=99, fallback=True)
        assert_row_equals(response, row, expected)
        assert_row_equals(rows, row, expected[:4])
    for labels, message in (
        (["buy", "veiw"], "types are buy, impression, view. Unknown event type.*veiw"),
        (["buy", ""], "one event type for each item"),
        (["buy"] * 3, "one event type for each item"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            served.for_events([["i1", "i2"]], [labels])

    for name in ("users", "histories"):
        (only_input,) = served.signatures[name].structured_input_signature[1].values()
        assert only_input.shape.as_list() == [None]
        for batch in (["nobody"], ["u1", "", "i1"]):
            shapes = {n: v.shape for n, v in served.signatures[name](tf.constant(batch)).items()}
            size = len(batch)
            assert shapes == {
                "items": (size, 4),
                "scores": (size, 4),
                "count": size,
                "source": size,
            }


@pytest.mark.parametrize("release", ["1", "2"])
def test_runs_of_earlier_releases_export(release, tmp_path):
    directory = ROOT / "tests" / "formats" / release
    model, expected = (
        ns.Recommender.load(directory / "finished"),
        pd.read_csv(directory / "recommended.csv"),
    )
    served = load_export(model, tmp_path)
    response = served(expected["user"].unique().tolist(), 3)
    assert decode_strings(response["item"]) == expected["item"].tolist()
    np.testing.assert_allclose(response["score"], expected["score"], atol=1e-4)
    assert_row_equals(
        served.for_histories([["i1", "i2"]]), 0, model.recommend(history=["i1", "i2"])
    )
    assert decode_strings(served.for_users(["nobody"])["source"]) == ["popular"]


def test_the_inner_product_is_the_score_without_the_item_to_item_signals(run, export_directory):
    model = ns.Recommender.load(run)
    for name in model.serving_model.pipeline.retriever.get_weighted(ItemToItem):
        model.serving_model.pipeline.retriever.weights[name] = 0
    users, items = (
        pd.read_parquet(export_directory / "embeddings" / f"{side}.parquet").set_index("id")[
            "vector"
        ]
        for side in ("users", "items")
    )
    expected = model.recommend("u1", 20)
    assert users["u1"][-1] == 1
    products = np.stack(items[expected["item"]]) @ users["u1"]
    np.testing.assert_allclose(products, expected["score"], atol=1e-4)


def test_embeddings_come_with_their_ids(run, export_directory):
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin
    from werkzeug.test import Client

    model = ns.Recommender.load(run).serving_model
    table = pd.read_parquet(export_directory / "embeddings" / "items.parquet")
    assert table["id"].tolist() == model.items.ids.tolist()

    pages = ProjectorPlugin(
        TBContext(logdir=str(export_directory / "embeddings"))
    ).get_plugin_apps()
    vectors, labels = (
        Client(pages[p]).get("?run=.&name=items").data for p in ("/tensor", "/metadata")
    )
    assert vectors == np.stack(table["vector"]).tobytes()
    assert labels.decode().split() == model.items.ids.tolist()


def test_an_export_is_not_overwritten_by_default(run, export_directory):
    with pytest.raises(ns.InputError, match="--overwrite"):
        ns.Recommender.load(run).export(export_directory)


def test_the_two_tower_example_learns():
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "two_tower.py"], text=True
    )
    actual, chance = map(float, re.findall(r"0\.\d+", output))
    assert actual > 2 * chance
