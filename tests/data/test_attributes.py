"""An attribute table is read like a log, and gives features, categories and filters."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from ns4ar_tf.data import ReadSettings
from ns4ar_tf.data.attributes import AttributeTable, features
from ns4ar_tf.errors import InputError

FILMS = {
    "Movie ID": ["007", "7", "8", "9"],
    "Title": ["Red Sky", "Red Sea, Blue", "Blue Moon", ""],
    "genres": ["Comedy|Drama", "Drama", "Horror | comedy", ""],
    "unit_price": ["2", "4.50", "5", ""],
}


@pytest.fixture
def films():
    return AttributeTable.read(pd.DataFrame(FILMS))


def get_cells(table):
    return {"Movie ID": list(table.ids)} | {name: list(c) for name, c in table.columns.items()}


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("items.csv", lambda frame, path: frame.to_csv(path)),
        ("items.csv", lambda frame, path: pd.concat([frame, frame]).to_csv(path, index=False)),
        ("items.tsv.gz", lambda frame, path: frame.to_csv(path, sep="\t", index=False)),
        ("items.parquet", lambda frame, path: frame.to_parquet(path)),
        ("items.json", lambda frame, path: frame.to_json(path, orient="records")),
    ],
)
def test_formats_read_alike(name, save, tmp_path):
    save(pd.DataFrame(FILMS), tmp_path / name)
    table = AttributeTable.read(tmp_path / name)
    assert get_cells(table) == FILMS
    assert list(table.titles) == FILMS["Title"]
    assert table.files == ((tmp_path / name).resolve(),)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("id,sku\n1,7\n2,8\n", {}),
        ("artist,id\nAbba,7\nBach,8\n", {}),
        ("ref,colour\n7.0,red\n8.0,red\n,blue\n", {}),
        ("colour,ref\nred,7\nred,8\n", {"item_column": "Ref"}),
        ("7::Up (2009)\n8::Her (2013)\n", {"item_column": 2}),
    ],
)
def test_the_id_column(text, settings, tmp_path):
    (tmp_path / "items.txt").write_text(text)
    assert list(AttributeTable.read(tmp_path / "items.txt", ReadSettings(**settings)).ids) == [
        "7",
        "8",
    ]


def test_lists_are_tags(tmp_path):
    (tmp_path / "items.jsonl").write_text('{"id": 1, "tags": ["a", "b"]}\n{"id": 2}\n')
    table = AttributeTable.read(tmp_path / "items.jsonl")
    assert list(table.columns["tags"]) == ["a|b", ""]
    assert table.titles is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,tag\n1,a\n2,b\n1,c\n", "line 4, column 'item': '1' is repeated"),
        ("", "is empty"),
        ("item,tag\n", "is empty"),
        (None, "does not exist"),
    ],
)
def test_invalid_tables(text, message, tmp_path):
    if text is not None:
        (tmp_path / "items.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        AttributeTable.read(tmp_path / "items.csv")


def test_reindex(films):
    table = films.reindex([8, "new", "007"])
    assert list(table.ids) == ["8", "new", "007"]
    assert list(table.titles) == ["Blue Moon", "", "Red Sky"]


def test_merge(films):
    newer = pd.DataFrame({"item": [10, 7], "title": ["New", "Renamed"], "year": [2020, 1999]})
    table = films.merge(AttributeTable.read(newer))
    assert list(table.ids) == ["007", "7", "8", "9", "10"]
    assert list(table.titles) == ["Red Sky", "Renamed", "Blue Moon", "", "New"]
    assert list(table.columns["year"]) == ["", "1999", "", "", "2020"]
    assert table.columns["genres"][1] == "Drama"
    assert get_cells(films) == FILMS


def test_features(films):
    # Blue, red, comedy and drama are each in two films, so they weigh the same.
    shared = np.array([[0, 1, 1, 1], [1, 1, 0, 1], [1, 0, 1, 0], [0, 0, 0, 0]])
    matrix = films.compute_features()
    assert matrix.dtype == np.float32
    assert matrix.toarray() == pytest.approx(shared / np.sqrt([[3], [3], [2], [1]]))


def test_numbers_fall_into_bins_but_codes_do_not():
    numbers = np.arange(20) ** 3
    prices = AttributeTable.read(pd.DataFrame({"item": range(20), "price": numbers}))
    assert np.array_equal(prices.compute_features().toarray(), np.eye(10).repeat(2, axis=0))
    brands = AttributeTable.read(pd.DataFrame({"item": range(20), "brand_id": numbers}))
    assert brands.compute_features().shape == (20, 0)


def test_the_width_is_bounded(films, monkeypatch):
    monkeypatch.setattr(features, "MAX_FEATURES", 3)
    assert films.compute_features().shape == (4, 3)


def test_tag_matrix(films):
    assert films.get_tag_matrix("Genres").toarray().tolist() == [
        [1, 1, 0],
        [0, 1, 0],
        [1, 0, 1],
        [0, 0, 0],
    ]


@pytest.mark.parametrize(
    ("conditions", "ids"),
    [
        ("genres=Comedy", ["007", "8"]),
        ("genres = horror|Drama", ["007", "7", "8"]),
        ("genres!=Horror", ["007", "7", "9"]),
        ("genres=Com", []),
        ("Unit Price<5", ["007", "7"]),
        ("unit_price=4.5", ["7"]),
        (["unitprice>=2", "genres!=Drama"], ["8"]),
        ([], ["007", "7", "8", "9"]),
    ],
)
def test_match_conditions(conditions, ids, films):
    assert list(films.ids[films.match_conditions(conditions).mask]) == ids


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("genre=Drama", "Did you mean 'genres'"),
        ("genres", "not a condition"),
        ("genres=|", "not a condition"),
        ("unit_price=<5", "not a condition"),
        ("unit_price<1+1", "plain number"),
        ("genres<5", "compares plain numbers"),
    ],
)
def test_a_bad_condition_is_explained(condition, message, films):
    with pytest.raises(InputError, match=message):
        films.match_conditions([condition])


def test_importing_is_light():
    heavy = "{'pandas', 'sklearn', 'numba', 'tensorflow'}"
    code = f"import sys, ns4ar_tf.data.attributes; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def read_text(text, tmp_path, entity="item", schema=None, **settings):
    (tmp_path / "table.csv").write_text(text)
    return AttributeTable.read(tmp_path / "table.csv", ReadSettings(**settings), entity, schema)


@pytest.mark.parametrize(
    "text",
    [
        'item,title,price\n1,"Red\npen",2\n2,Ink,3\n',
        "item,title,price\n1,Pen,2\n2,Ink,3\nTotal,,5\n",
        "Stock,March\nitem,title,price\n1,Pen,2\n2,Ink,3\n",
    ],
)
def test_spreadsheet_additions_change_no_id_or_column(text, tmp_path):
    table = read_text(text, tmp_path)
    assert (list(table.ids), list(table.columns)) == (["1", "2"], ["title", "price"])


def test_a_user_table(tmp_path):
    table = read_text("item,customer_id,age\npen,7,30\npen,8,40\n", tmp_path, "user")
    assert list(table.ids) == ["7", "8"]
    assert table.check_join(["7", "9"]).endswith("it has 1 of the log's 2 users")
    assert table.entity == "user"


def test_a_cell_that_resembles_an_id_name_is_no_header(tmp_path):
    table = read_text("ref,country\n1,FR\n2,ID\n3,FR\n", tmp_path, "user")
    assert list(table.ids) == ["1", "2", "3"]


def test_flags_name_the_id_and_title_columns(tmp_path):
    text = "shelf,caption,ref\nA,Pen,7\nA,Ink,8\n"
    with pytest.raises(InputError, match=r"column 'shelf'.*--item_table_id_column.*'ref'"):
        read_text(text, tmp_path)
    with pytest.raises(InputError, match="--title_column=label is not in"):
        read_text(text, tmp_path, item_table_id_column="ref", title_column="label")
    table = read_text(text, tmp_path, item_table_id_column="ref", title_column="caption")
    assert list(table.titles) == ["Pen", "Ink"]


@pytest.mark.parametrize(
    ("text", "titles"),
    [
        ("ref,caption\n8,Nib\n", ["Pen", "Nib"]),
        ("B,Nib,8\n", ["Pen", "Nib"]),
        ("item,shelf\n8,B\n", ["Pen", "Ink"]),
        ("shelf,caption,ref\n", ["Pen", "Ink"]),
        ("", ["Pen", "Ink"]),
    ],
)
def test_a_later_table_is_read_by_the_schema(text, titles, tmp_path):
    flags = {"item_table_id_column": "ref", "title_column": "caption"}
    table = read_text("shelf,caption,ref\nA,Pen,7\nA,Ink,8\n", tmp_path, **flags)
    later = read_text(text, tmp_path, schema=table.schema, **flags)
    later.check_join(table.ids, is_update=True)
    assert list(table.merge(later).titles) == titles


def test_a_later_table_needs_its_id_column(films, tmp_path):
    with pytest.raises(InputError, match="no id column 'Movie ID'"):
        read_text("Title,genres\nUp,Drama\n", tmp_path, schema=films.schema)


def test_check_join(films, caplog):
    assert "it has 2 of the log's 3 items" in films.check_join(["007", "8", "10"])
    assert not caplog.text
    films.check_join(["8", "10", "11"])
    assert "has only 1 of the log's 3 items" in caplog.text
    with pytest.raises(InputError, match="has none of the log's"):
        films.check_join(["10"])
    assert "it has 0 of the run's 1 items" in films.check_join(["10"], is_update=True)
    with pytest.raises(InputError, match="'9' where the log has '009'"):
        films.check_join(["007", "8", "009"])


@pytest.mark.parametrize(
    ("condition", "ids", "unmatched"),
    [
        ("price!=0", "bcd", []),
        ("price=20", "bc", []),
        ("price=2E+01|0", "abc", []),
        ("code=7", "b", []),
        ("code=007|008", "a", ["code=008"]),
        ("price>99", "", ["price>99"]),
        ("added>=2024-02-01", "bc", []),
        ("added<=2024-02-01", "ab", []),
        ("added=2024-02-01", "b", []),
        ("added<2024-02-01 09:00", "a", []),
    ],
)
def test_numbers_and_dates_compare_by_value(condition, ids, unmatched):
    columns = {
        "item": list("abcd"),
        "price": ["0.00", "20.00", "20", ""],
        "code": ["007", "7", "", ""],
        "added": ["31/01/2024", "01/02/2024 10:00", "02/02/2024", ""],
    }
    table = AttributeTable.read(pd.DataFrame(columns))
    result = table.match_conditions(condition)
    assert ("".join(table.ids[result.mask]), result.unmatched) == (ids, unmatched)


def test_category_codes():
    columns = {
        "item": range(5),
        "shelf": [110, 110, 205, 205, None],
        "colour": ["Red", "red", "blue", "blue", "red"],
        "tags": ["a|b", "a", "a", "b", "b"],
        "price": [1.5, 1.5, 2.5, 2.5, 2.5],
        "serial": list("vwxyz"),
    }
    codes = AttributeTable.read(pd.DataFrame(columns)).get_category_codes()
    actual = {name: values.tolist() for name, values in codes.items()}
    assert actual == {"shelf": [0, 0, 1, 1, -1], "colour": [1, 1, 0, 0, 1]}
