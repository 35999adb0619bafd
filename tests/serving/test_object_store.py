"""Logs, attribute tables and lists in a real MinIO."""

import gzip
import io
import os
import pickle

import pandas as pd
import pytest
from pyarrow import fs

import ns4ar_tf as ns
from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.errors import InputError


@pytest.fixture
def root(s3_bucket):
    return f"s3://{s3_bucket.base_path.rstrip('/')}"


def put_objects(bucket, contents):
    for key, content in contents.items():
        with bucket.open_output_stream(key, compression=None) as stream:
            stream.write(content)


def read_objects(bucket):
    contents = {}
    for info in bucket.get_file_info(fs.FileSelector("", recursive=True)):
        if info.is_file:
            with bucket.open_input_file(info.path) as file:
                contents[info.path] = file.read()
    return contents


def test_an_object_a_prefix_and_a_glob_are_read(s3_bucket, root):
    put_objects(
        s3_bucket,
        {
            "my log/day=1/part-0.csv.gz": gzip.compress(b"user,item\nann,a\n"),
            "my log/day=2/part-0.csv": b"user,item\nbob,b\n",
            "shown.csv": b"user,item\nann,b\n",
            "items.parquet": pd.DataFrame({"item": ["a"], "brand": ["x"]}).to_parquet(),
        },
    )
    for key, expected in {
        "my log": ["ann", "bob"],
        "my log/": ["ann", "bob"],
        "my log/day=2/part-0.csv": ["bob"],
        "my log/*/*.gz": ["ann"],
    }.items():
        dataset = ns.load(f"{root}/{key}")
        assert dataset.user_ids.tolist() == expected
        assert dataset.reports[0].source.startswith(f"{root}/my log/day=")
    dataset = ns.load(f"{root}/my log", impressions=f"{root}/shown.csv")
    assert (dataset.name, dataset.table.is_click.tolist()) == ("my log", [True, True, False])
    assert AttributeTable.read(f"{root}/items.parquet").columns["brand"].tolist() == ["x"]


def test_errors_name_the_object(s3_bucket, root):
    put_objects(s3_bucket, {"items.csv": b"item,brand\na,x\na,y\n", "log.jsonl": b'{"user"'})
    with pytest.raises(InputError, match=f"^{root}/items.csv, line 3"):
        AttributeTable.read(f"{root}/items.csv")
    with pytest.raises(InputError, match=f"^{root}/log.jsonl, line 1"):
        ns.load(f"{root}/log.jsonl")
    with pytest.raises(InputError, match=f"There is no object at {root}/absent"):
        ns.load(f"{root}/absent")


def test_keys_in_a_url_are_used_and_not_kept(s3_bucket, root, monkeypatch):
    put_objects(s3_bucket, {"log.csv": b"user,item\nann,a\n", "shown.csv": b"user,item\nann,b\n"})
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(InputError, match="cannot be read") as error:
        ns.load(f"{root}/log.csv")
    assert "wrong-secret" not in str(error.value)
    root = root.replace("//", f"//{key}:{secret}@")
    dataset = ns.load(f"{root}/log.csv", impressions=f"{root}/shown.csv")
    assert len(dataset.table) == 2
    assert not any(text.encode() in pickle.dumps(dataset) for text in (key, secret))


def test_lists_replace_only_lists(s3_bucket, root, make_random_recommender, monkeypatch):
    monkeypatch.setattr("ns4ar_tf.serving.handler.MAX_BATCH_USERS", 4)
    monkeypatch.setattr("ns4ar_tf.serving.output.MIN_PART_ROWS", 1)
    model = make_random_recommender()
    foreign = dict.fromkeys(["a.csv", "b/part-00000.parquet", "c/a.parquet", "lists/a.txt"], b"a,b")
    put_objects(s3_bucket, foreign)
    for key in ("a.csv", "b/", "c"):
        with pytest.raises(InputError, match="Write somewhere else"):
            model.write_recommendations(f"{root}/{key}")
    users = [f"u{index}" for index in range(5)]
    for key in ("lists.csv", "lists.parquet", "lists/"):
        model.write_recommendations(f"{root}/{key}")  # 3 parts
        model.write_recommendations(f"{root}/{key}", users)  # 2 parts
        with pytest.raises(InputError, match="nobody"):
            model.write_recommendations(f"{root}/{key}", ["nobody"])

    contents, expected = read_objects(s3_bucket), model.recommend(users).values.tolist()
    parts = [contents.pop(f"lists/part-0000{index}.parquet") for index in range(2)]
    for files in (parts, [contents.pop("lists.parquet")]):
        assert pd.concat(map(pd.read_parquet, map(io.BytesIO, files))).values.tolist() == expected
    actual = pd.read_csv(io.BytesIO(contents.pop("lists.csv")), dtype={"score": "float32"})
    assert actual.values.tolist() == expected
    assert contents == foreign | {"lists/_SUCCESS": b""}
