"""Reading by blocks, without the unused columns, and within the available memory."""

import io
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ns4ar_tf import load
from ns4ar_tf.data.readers import blocks, delimited, memory, parquet
from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.files import read_file
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.errors import InputError

ROW_COUNT = 400
ROWS = np.arange(ROW_COUNT)
LOG = pd.DataFrame(
    {
        "user": [f"u{row % 37}" for row in ROWS],
        "review": [f'Review {row},\n"quoted"' for row in ROWS],
        "item": ROWS % 41,
        "seen": pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h").astype(str),
        "price": ROWS + 0.5,
        "quantity": ROWS - 3,
    }
)


@pytest.fixture(params=["csv", "parquet"])
def log_path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 1000)
    path = tmp_path / f"log.{request.param}"
    getattr(LOG, f"to_{request.param}")(path, index=False)
    return path


def test_only_columns_that_may_have_a_role_are_kept(log_path):
    def list_unread_columns(**settings):
        frame = read_file(log_path, ReadContext(ReadSettings(**settings))).frame
        assert list(frame) == list(LOG)
        return [name for name in frame if frame[name].nunique() == 1]

    assert list_unread_columns() == ["review", "price"]
    assert list_unread_columns(weight_column="Price", time_column="none") == ["review", "seen"]
    assert list_unread_columns(weight_column="5") == []


def test_a_file_of_many_blocks_loads_as_its_frame_does(log_path):
    actual, expected = load(log_path), load(LOG)
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame())
    assert len(actual.table) == ROW_COUNT - 3  # without the negative quantities
    assert actual.reports[0].unused_columns == ["review", "price"]


def test_a_label_that_first_occurs_in_the_last_block_is_not_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 1000)
    LOG.assign(state=["ok"] * (ROW_COUNT - 1) + ["refunded"]).to_csv(tmp_path / "log.csv")
    with pytest.raises(InputError, match=r"'state' .* could tell clicks from other events"):
        load(tmp_path / "log.csv")


CELLS = st.sampled_from(
    ["a", "", '5" disk', '"a,b"', '"a\nb"', '"\n"', '"a""\n,""b"', '""', '"a"b']
)


@given(st.lists(st.lists(CELLS, min_size=1, max_size=3), min_size=1), st.integers(1, 20))
def test_no_block_ends_within_a_record(rows, block_size):
    records = [",".join(row) + "\n" for row in rows]
    with patch.multiple(blocks, BLOCK_SIZE=block_size, HEAD_LINES=1):
        lines = blocks.read_line_blocks(io.StringIO("".join(records)))
        joined = list(blocks.join_quoted_records(lines, ","))
    assert b"".join(joined).decode() == "".join(records)
    assert set(np.cumsum([*map(len, joined)])) <= set(np.cumsum([*map(len, records)]))


def test_a_log_that_cannot_fit_is_refused_before_its_rows_are_read(log_path, monkeypatch):
    monkeypatch.setattr(memory, "_BYTES_PER_ROW", 1e10)
    monkeypatch.delattr(delimited, "_convert_to_series")
    monkeypatch.delattr(parquet.pd, "read_parquet")
    with pytest.raises(InputError, match=r"needs about [34]\d\d\d\.\d GB of memory for [34]\d\d "):
        load(log_path)
