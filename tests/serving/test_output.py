"""Output to local files and directories."""

import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pyarrow import parquet

from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.vocabulary import Vocabulary
from ns4ar_tf.errors import InputError
from ns4ar_tf.serving.options import RecommendOptions, SimilarOptions
from ns4ar_tf.serving.output import write_table

LARGE_ID = 2**63 - 100  # float64 would round it


@pytest.fixture
def model(make_random_recommender, monkeypatch):
    monkeypatch.setattr("ns4ar_tf.serving.handler.MAX_BATCH_ROWS", 1)  # a batch for each list
    model = make_random_recommender()
    users = Vocabulary("user", np.array([str(index - 1) for index in range(12)], object))
    items = Vocabulary("item", np.array([str(LARGE_ID + index) for index in range(30)], object))
    model.serving_model = replace(model.serving_model, users=users, items=items)
    return model


@pytest.mark.parametrize(
    ("roles", "last_user", "user_type", "item_type"),
    [
        (("user", "item"), "99", int, int),
        (("item",), "99", str, int),
        ((), "99", str, str),
        (("user", "item"), "guest", str, int),
        (("user",), "099", str, str),
        (("user",), str(2**63), str, str),
    ],
)
def test_integer_ids_stay_integers(model, tmp_path, roles, last_user, user_type, item_type):
    model.schema, out = LogSchema(integer_id_roles=roles), str(tmp_path / "out.parquet")
    users = ["-1", "0", last_user]
    write_table(lambda: model.handler.recommend(RecommendOptions(users, 1, fallback=True)), out)
    actual, expected = parquet.read_table(out).to_pydict(), model.recommend(users, 1, fallback=True)
    assert actual["user"] == list(map(user_type, users))
    assert actual["item"] == list(map(item_type, expected["item"]))


def test_the_queries_of_similar_are_item_ids(model, tmp_path):
    model.schema, out = LogSchema(integer_id_roles=("item",)), str(tmp_path / "out.parquet")
    write_table(lambda: model.handler.find_similar(SimilarOptions([str(LARGE_ID)], 1)), out)
    assert parquet.read_table(out)["query"].to_pylist() == [LARGE_ID]


def test_a_directory_gets_parts_that_replace_only_parts(model, tmp_path, monkeypatch):
    monkeypatch.setattr("ns4ar_tf.serving.output.MIN_PART_ROWS", 9)
    (tmp_path / "notes.txt").write_text("mine")
    model.write_recommendations(tmp_path, k=5)  # 6 parts of 2 lists
    model.write_recommendations(tmp_path, k=2)
    with pytest.raises(InputError, match="nobody"):
        model.write_recommendations(tmp_path, ["nobody"])
    parts = sorted(tmp_path.glob("*.parquet"))
    assert [parquet.read_metadata(path).num_rows for path in parts] == [10, 10, 4]
    assert (tmp_path / "_SUCCESS").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"
    (tmp_path / "notes.txt").unlink()
    assert pd.read_parquet(tmp_path).values.tolist() == model.recommend(k=2).values.tolist()

    with pytest.raises(InputError, match="is an input"):
        model.write_recommendations(tmp_path, block_pairs=tmp_path)
    for name in ("part-00001.parquet", "part-00007.parquet", "sales.parquet"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(InputError, match=name):
            model.write_recommendations(tmp_path, k=5)
        assert (tmp_path / name).read_text() == "mine"
        (tmp_path / name).unlink()


@pytest.mark.parametrize("out", ["lists.csv", "lists.parquet", "lists/", "sqlite:///a.db?table=a"])
def test_a_written_batch_is_released(model, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    stream, references, live_counts = model.handler.recommend(RecommendOptions()), [], []

    def iter_batches():
        for batch in stream.batches:
            live_counts.append(sum(reference() is not None for reference in references))
            references.append(weakref.ref(batch.scores))
            yield batch

    write_table(lambda: replace(stream, batches=iter_batches()), out)
    assert len(live_counts) == 12
    assert max(live_counts) <= 1
