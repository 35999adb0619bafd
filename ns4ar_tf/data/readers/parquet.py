"""Reads the columns in use of a Parquet file."""

from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.memory import check_reading_memory
from ns4ar_tf.data.readers.raw_table import RawTable
from ns4ar_tf.data.readers.unused_columns import find_unused_columns, make_placeholder_cells

_HEAD_ROWS = 10_000


def read_parquet(source: str, file: Any, context: ReadContext) -> RawTable:
    """The cells of `file`, a path or a seekable stream that messages call `source`."""
    with parquet.ParquetFile(file) as reader:
        row_count, schema = reader.metadata.num_rows, reader.schema_arrow
        head = pa.Table.from_batches([], schema)
        if batch := next(reader.iter_batches(_HEAD_ROWS), None):
            head = pa.Table.from_batches([batch])
    head_frame = RawTable.from_frame(source, head.to_pandas()).frame
    unused = [name for name in find_unused_columns(head_frame, context) if name in schema.names]
    used = head.drop_columns(unused)
    check_reading_memory(source, row_count, used.nbytes * row_count / max(len(head), 1))
    frame = pd.read_parquet(
        file,
        columns=used.column_names if unused else None,
        dtype_backend="numpy_nullable",
        partitioning=None,
        pre_buffer=False,
        read_dictionary=[name for name in used.column_names if _has_repeated_text(used[name])],
        to_pandas_kwargs={"self_destruct": True, "split_blocks": True},
    )
    pa.default_memory_pool().release_unused()
    table = RawTable.from_frame(source, frame)
    if unused:
        placeholders = dict.fromkeys(unused, make_placeholder_cells(row_count))
        table.frame = table.frame.assign(**placeholders)[head_frame.columns]
    return table


def _has_repeated_text(cells: pa.ChunkedArray) -> bool:
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    return is_text and 2 * len(cells.unique()) < len(cells)
