"""One log, saved in many ways, reads the same; a faulty one says where and why."""

import bz2
import gzip
import io
import lzma
import zipfile
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ns4ar_tf.data import load
from ns4ar_tf.data.loading import load_with_schema
from ns4ar_tf.data.readers import blocks
from ns4ar_tf.errors import InputError

ROWS = "1,10,1\n1,11,0\n2,10,1\n3,12,1\n"
CLEAN = "user,item,click\n" + ROWS
STATES = ({"1 10", "2 10", "3 12"}, {"1 11"})
JSON_LINES = """{"user": 1, "item": "10", "click": true, "tags": ["a"]}
{"item": 11, "user": "1", "click": false}

{"user": 2.0, "item": 10, "click": 1}
{"user": 3, "item": 12, "click": "yes"}"""
SPELLINGS = {
    "clean": CLEAN,
    **{
        f"separator {separator!r}": CLEAN.replace(",", separator)
        for separator in ["\t", ";", "|", " ", "::"]
    },
    "aligned": CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "quoted": '"' + CLEAN.strip().replace(",", '", "').replace("\n", '"\n"') + '"',
    "other names": "userId,Item ID,IS_CLICK\n" + ROWS,
    "recbole": ("user_id:token,item_id:token,label:float\n" + ROWS).replace(",", "\t"),
    "reordered": "clicked,video_id,uid\nyes,10,1\nNo,11,1\nTRUE,10,2\n1.0,12,3\n",
    "pandas index": ",user,item,click\n0,1.0,10,1\n1,1.0,11,0\n2,2.0,10,1\n3,3.0,12,1\n",
    "no header": ROWS,
    "title": "Clicks of March,,\n# exported: today\n\n" + CLEAN,
    "title, no header": "Clicks of March\n\n" + ROWS.replace(",", " ") + "End of report\n",
    "commented header": "# user item click\n" + ROWS.replace(",", " "),
    "blank rows": CLEAN.replace("\n", "\n\n  \n") + ",,\n",
    "trailing separators": "user,item,click\n" + ROWS.replace("\n", ",\n"),
    "total": CLEAN + "Total,43,3\n(4 rows)\n",
    "rule": "user|item|click\n--|--|--\n" + ROWS.replace(",", "|"),
    "two exports": CLEAN + CLEAN,
    "json lines": JSON_LINES,
}


def compress_as_zip(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("log.csv", content)
    return buffer.getvalue()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_read_alike(spelling, write, states):
    dataset = load(write(SPELLINGS[spelling]))
    assert states(dataset) == STATES
    assert list(dataset.user_ids) == ["1", "2", "3"]
    assert list(dataset.item_ids) == ["10", "11", "12"]


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("GZ", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zip", compress_as_zip),
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_compressed_whole_and_cut_short(suffix, compress, write, states):
    content = compress(CLEAN.encode())
    assert states(load(write(content, f"log.csv.{suffix}"))) == STATES
    with pytest.raises(InputError, match="cannot be read"):
        load(write(content[:-9], f"log.csv.{suffix}"))


def test_parquet_and_json_array(write, states):
    frame = pd.read_csv(io.StringIO(CLEAN))
    dataset = load(write(frame.to_parquet(), "log.parquet"))
    assert states(dataset) == STATES
    assert not dataset.integer_users
    assert states(load(write(frame.to_json(orient="records", indent=1), "log.json"))) == STATES


@pytest.mark.parametrize(
    "line", ["{},5", "{} 5", '{{"user": "{}", "item": 5}}'], ids=["csv", "spaces", "json"]
)
def test_ids_are_text(line, write):
    ids = ["7", "NA", "007", "9223372036854775808", "9223372036854775809"]
    assert list(load(write("\n".join(map(line.format, ids)))).user_ids) == ids


def test_long_json_numbers_survive(write):
    dataset = load(write('{"user": 9223372036854775809, "item": 5}', "log.jsonl"))
    assert list(dataset.user_ids) == ["9223372036854775809"]


def test_ids_that_resemble_non_data_rows_are_kept(write, states):
    dataset = load(write('item,user\nTotal,ann\n#ml,bob\n"Up, up",bob\n'))
    assert states(dataset)[0] == {"ann Total", "bob #ml", "bob Up, up"}


def test_lists_allow_a_user_without_items(write, states):
    dataset = load(write("My 3 lists\n0 5 6 7\n1\n2 5\n3 6 7\nEnd of 3 lists\n", "log.txt"))
    assert states(dataset)[0] == {"0 5", "0 6", "0 7", "2 5", "3 6", "3 7"}


def test_what_was_dropped_is_reported(write, caplog):
    dataset = load(write("Report\n" + CLEAN + "4,,1\n,13,1\n,14,0\n1,10,0\n"))
    summary = dataset.summary()
    assert summary["dropped"] == {
        "a title, comment or total": 1,
        "a row without a user": 2,
        "a row without an item": 1,
    }
    assert [summary[key] for key in ("users", "items", "clicks", "shown")] == [3, 3, 3, 1]
    assert summary["repeated_rows"] == 1
    assert "dropped 2 × a row without a user" in dataset.describe()
    assert "dropped 2 × a row without a user" in caplog.text


def test_another_encoding_must_be_named(write):
    path = write("user,item\nZoë,1\n".encode("cp1252"))
    with pytest.raises(InputError, match="--encoding"):
        load(path)
    assert list(load(path, encoding="cp1252").user_ids) == ["Zoë"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "log.csv is empty"),
        ("user,item\n", "no row with both a user"),
        ("user,item,click\n1,2,0\n", "no clicks"),
        ("Title\n\n" + CLEAN + "\n4,13,maybe\n", r"log.csv, line 9, column 'click': 'maybe'"),
        ('user,item,click,note\n1,2,1,"a\nb"\nfooter\n1,3,,c\n', "line 5, column 'click'"),
        (CLEAN + "4,13,1,9\n", "log.csv, line 6, column 4: 4 fields where 3"),
        ("user item\n1 u1 i1\n2 u2 i1\n", "line 2, column 3"),
        ("1 2\n1 3\n2 3\n2 4\n3 4 5\n", "line 5, column 3.*--layout=lists"),
        ('user,item,note\n1,2,"open\n1,3,x\n', "line 2: a quote is never closed"),
        ("user,item\n1.23457E+18,2\n", "line 2, column 'user'.*spreadsheet has rounded"),
        ('{"user": 1, "item": 2}\n{"user": 1,\n', "line 2, column 12: not valid JSON"),
        ('{"user": 1, "item": [2, 3]}\n', "lists or records in column"),
    ],
)
def test_errors_are_located_in_one_line(content, message, write):
    with pytest.raises(InputError, match=message) as error:
        load(write(content))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("invalid_row", ["4,13,maybe,\n", "4,13,1,,9\n"])
def test_an_invalid_row_is_located_in_a_file_of_many_blocks(invalid_row, write, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 256)
    start = "user,item,click,note\n" + '1,2,1,"a\nb"\n# remark\n' * 100
    id_columns = {"user_column": "user", "item_column": "item"}
    assert load(write(start), **id_columns).summary()["rows"] == 100
    with pytest.raises(InputError, match="line 302,"):
        load(write(start + invalid_row * 100), **id_columns)


SCHEMA = load(pd.DataFrame({"user": [1], "item": [10], "time": [1]})).schema
FRAGMENTS = [*',,;\t "\n\n\n#{[01a\0', "user,item", ",click", ",time", ",rating", "1/2/2024", "::"]


@settings(
    max_examples=120,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(["", "user,item,time\n", ROWS]), st.lists(st.sampled_from(FRAGMENTS)))
def test_any_text_loads_or_is_refused(write, start, fragments):
    with suppress(InputError):
        load(write(start + "".join(fragments))).describe()
    with suppress(InputError):
        load_with_schema(write(start + "".join(fragments)), SCHEMA, "events", ["1"], ["10"], (0, 1))
