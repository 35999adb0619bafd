"""Exports of shops and analytics tools are read correctly, or refused with the right flag."""

import json
import sqlite3
from contextlib import closing
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from ns4ar_tf.data import load
from ns4ar_tf.errors import InputError

USERS, CODES = [f"u{row % 5}" for row in range(12)], [f"c{row % 7}" for row in range(12)]
RECORDS = [
    {"user": "a", "page": {"ref": 1}, "lines": [{"ref": 7, "qty": 1}, {"ref": 8, "qty": 2}]},
    {"user": "b", "page": {"ref": 2}, "lines": []},
    {"user": "b", "page": None, "lines": [{"ref": 9, "qty": 1}]},
]


@pytest.mark.parametrize(
    ("columns", "role", "problem"),
    [
        ({"user": USERS, "item": [1, 2, 3, 1, 1, 2] * 2, "ref": CODES}, "item", "counts lines"),
        ({"user": USERS, "item": "web", "ref": CODES}, "item", "has only one value"),
        ({"user": ["a", "b", *[None] * 10], "item": CODES, "ref": USERS}, "user", "10 of 12 rows"),
    ],
)
def test_an_inferred_id_column_is_checked_against_its_cells(columns, role, problem):
    frame = pd.DataFrame(columns)
    with pytest.raises(InputError, match=f"{problem}.*--{role}_column.*'ref'"):
        load(frame)
    assert load(frame, **{f"{role}_column": "ref"}).shape == (5, 7)
    assert load(frame, **{f"{role}_column": role}).reports[0].columns[role] == role


def test_standard_names(write):
    report = load(write("household_id,Item #,SKU\n1,1,a\n")).reports[0]
    assert report.columns == {"user": "household_id", "item": "SKU"}
    with pytest.raises(InputError, match="no item column among 'user', 'Location', 'app'"):
        load(write("user,Location,app\n1,shop,7\n"))


@pytest.mark.parametrize("placeholder", ["0", "(not set)"])
def test_a_frequent_placeholder_is_refused(placeholder):
    frame = pd.DataFrame({"user": [placeholder] * 12 + ["1", "2", "2"], "item": range(15)})
    with pytest.raises(InputError, match="12 rows have no id"):
        load(frame)
    assert list(load(frame, missing_ids=placeholder).user_ids) == ["1", "2"]


@pytest.mark.parametrize("others", [[1] * 4 + [2], [1] + [2] * 8])
def test_zero_is_an_id_among_indices(others):
    assert load(pd.DataFrame({"user": [0] * 12 + others, "item": "a"})).shape == (3, 1)


@pytest.mark.parametrize("name", ["log.jsonl", "log.parquet"])
def test_a_path_names_a_nested_field(name, write, states):
    is_json = name.endswith("jsonl")
    content = "\n".join(map(json.dumps, RECORDS)) if is_json else pd.DataFrame(RECORDS).to_parquet()
    path = write(content, name)
    with pytest.raises(InputError, match=r"'page\.ref', 'lines\.ref'"):
        load(path)
    assert states(load(path, item_column="page.ref"))[0] == {"a 1", "b 2"}
    dataset = load(path, item_column="lines.ref", weight_column="lines.qty")
    assert states(dataset)[0] == {"a 7", "a 8", "b 9"}
    assert dataset.table.weights.tolist() == [1, 2, 1]
    assert dataset.summary()["dropped"] == {"a row without an item": 1}


def test_parquet_id_types(tmp_path):
    users = pa.array([Decimal(100), Decimal(0)], pa.decimal128(38, 9))
    parquet.write_table(pa.table({"user": users, "item": ["7", "8"]}), tmp_path / "log.parquet")
    dataset = load(tmp_path / "log.parquet")
    assert list(dataset.user_ids) == ["0", "100"]
    assert dataset.schema.integer_id_roles == ("user",)


def test_rating_files_are_a_split(write, tmp_path):
    write("1\t7\t4\t1706659200\n2\t8\t5\t1706659300\n", "films.train.rating")
    write("1\t8\t3\t1706659400\n", "films.test.rating")
    write("(1,8)\t5\t6\n", "films.test.negative")
    assert load(tmp_path).table.partitions.tolist() == [0, 0, 2]


@pytest.mark.parametrize("pattern", ["", "*.parquet"])
def test_a_table_with_a_transaction_log_is_refused(pattern, write, tmp_path):
    write(pd.DataFrame({"user": [1], "item": [7]}).to_parquet(), "part-0.parquet")
    write("{}", "_delta_log/0.json")
    with pytest.raises(InputError, match="Export its current version"):
        load(str(tmp_path / pattern))


def test_a_database_file_is_named_as_one(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute("create table log (user, item)")
    with pytest.raises(InputError, match="is a SQLite database"):
        load(tmp_path / "shop.db")


def test_a_flag_for_a_source_that_is_not_read_is_reported(write, caplog):
    dataset = load(write("user,item,stars\n1,7,5\n"), min_rating=4)
    load(dataset, min_rating=4)
    assert not caplog.text
    load(dataset, min_rating=3)
    assert "--min_rating has no effect" in caplog.text
