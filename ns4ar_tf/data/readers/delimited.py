"""Reads text whose lines are the rows of a table, or a user and then their items, by blocks."""

import io
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice, starmap
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ns4ar_tf.data.readers.blocks import HEAD_LINES, join_quoted_records
from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.invalid_rows import COMMENT_LINE, NON_DATA_REASON
from ns4ar_tf.data.readers.memory import check_reading_memory
from ns4ar_tf.data.readers.raw_table import TEXT, RawTable, make_column_names
from ns4ar_tf.data.readers.text_format import WHITESPACE, TextFormat, infer_format, names_id_column
from ns4ar_tf.data.readers.unused_columns import PLACEHOLDERS, find_unused_columns
from ns4ar_tf.data.schema import ID_ROLES
from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.parallel import get_thread_count

_HEAD_BYTES, _HEAD_ROWS = 4_000_000, 10_000
_MAX_THREADS = 8  # each holds a block
_DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())
_SMALL_DICTIONARY_TYPE = pa.dictionary(pa.int8(), pa.string())


class _ParsedBlock(NamedTuple):
    cells: pa.Table
    line_numbers: Sequence[int] | np.ndarray  # on which each row starts
    text_bytes: int
    skipped_row_count: int = 0


def read_delimited(
    source: str, blocks: Iterator[bytes], text_bytes: int, context: ReadContext
) -> RawTable:
    """The cells of `source`.

    Args:
        source: The file's name in messages.
        blocks: The result of `read_line_blocks`, which has at least one block.
        text_bytes: A lower bound on their total size.
        context: Gives the flags and the schema.
    """
    head = next(blocks)
    if b"\0" in head[:4]:
        raise InputError(f"{source} is not text. If it is UTF-16, pass --encoding=utf-16-le.")
    lines = list(islice(io.BytesIO(head[:_HEAD_BYTES]), HEAD_LINES))
    sample = [line.decode(errors="ignore").rstrip("\n") for line in lines]
    layout = infer_format(source, sample, context)
    blocks = chain([head[sum(map(len, lines[: layout.first_line])) :]], blocks)
    if layout.has_lists:
        parsed_blocks: Iterator[_ParsedBlock] = starmap(
            _parse_lists, _number_blocks(blocks, layout)
        )
    else:
        parsed_blocks = _parse_table(source, blocks, layout, context)
    table = _concatenate_blocks(source, parsed_blocks, text_bytes)
    table.dropped[NON_DATA_REASON] += layout.title_line_count
    if layout.has_lists:  # the rows of one line share their index
        table.frame.index, table.get_row_number = pd.Index(table.frame.pop("line").array), int
    return replace(
        table, has_header=bool(layout.header) and not layout.has_lists, has_lists=layout.has_lists
    )


def _number_blocks(blocks: Iterable[bytes], layout: TextFormat) -> Iterator[tuple[bytes, int]]:
    """Each of `blocks` with the number of its first line."""
    line_number = layout.first_line + 1
    for block in blocks:
        yield block, line_number
        line_number += block.count(b"\n")


def _parse_lists(text: bytes, first_line: int) -> _ParsedBlock:
    text = text.translate(bytes.maketrans(b",;", b"  "), delete=b'"')
    lines = pc.split_pattern(pa.array([text], pa.string()), "\n").flatten()
    fields = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines))
    items = pc.list_slice(fields, 1)
    line = pc.list_parent_indices(items).to_numpy()
    users = pc.list_element(fields, 0).dictionary_encode().take(line)
    cells = {"1": users, "2": pc.list_flatten(items).dictionary_encode(), "line": line + first_line}
    return _ParsedBlock(pa.table(cells), (), len(text))


def _parse_table(
    source: str, blocks: Iterator[bytes], layout: TextFormat, context: ReadContext
) -> Iterator[_ParsedBlock]:
    blocks, separator = _normalize_separator(blocks, layout.separator)
    numbered_blocks = _number_blocks(join_quoted_records(blocks, separator), layout)
    parser = _CsvParser(source, replace(layout, separator=separator))
    first = parser.parse_block(*next(numbered_blocks, (b"\n", layout.first_line + 1)))
    head = (
        first.cells[:_HEAD_ROWS]
        .cast(pa.schema(dict.fromkeys(first.cells.column_names, pa.string())))
        .to_pandas()
    )
    ids = [name for name in head for role in ID_ROLES if names_id_column([name], role, context)]
    parser = replace(
        parser,
        unused_columns=find_unused_columns(head, context) if layout.header else (),
        text_columns=[n for n in head if n not in ids and 10 * head[n].nunique() > _HEAD_ROWS],
    )
    yield first._replace(cells=parser.compress_cells(first.cells))
    thread_count = min(get_thread_count(), _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(
            lambda block: parser.parse_block(*block), numbered_blocks, buffersize=thread_count
        )


@dataclass(frozen=True)
class _CsvParser:
    source: str
    layout: TextFormat
    unused_columns: Collection[str] = ()
    text_columns: Collection[str] = ()  # whose cells seldom repeat, so not dictionary-encoded

    def parse_block(self, text: bytes, first_line: int) -> _ParsedBlock:
        """The records of `text`, which starts on the line with the number `first_line`."""
        cells, skipped_rows = self._read_cells(text, first_line)
        row_count = len(cells) + len(skipped_rows)
        lines: range | np.ndarray = range(first_line, first_line + row_count)
        if skipped_rows:
            lines = (
                np.delete(np.arange(row_count), [row.number - 1 for row in skipped_rows])
                + first_line
            )
        has_odd_quotes = text.count(b'"') % 2
        if len(cells) and (has_odd_quotes or text.count(b"\n", 0, -1) >= row_count):
            breaks = np.sum(
                [pc.count_substring(c.cast(pa.string()), "\n") for c in cells.columns], axis=0
            )
            lines = np.asarray(lines) + np.cumsum(breaks) - breaks
            if has_odd_quotes and breaks.any():
                location = f"{self.source}, line {lines[breaks > 0][-1]}"
                raise InputError(f"{location}: a quote is never closed. Remove it.")
        skipped_row_count = sum(bool(row.text.strip(",;| \t")) for row in skipped_rows)
        return _ParsedBlock(self.compress_cells(cells), lines, len(text), skipped_row_count)

    def compress_cells(self, cells: pa.Table) -> pa.Table:
        """`cells` with one byte a row in the unused columns, and in those with few values."""
        columns = {}
        for name, column in zip(cells.column_names, cells.columns, strict=True):
            if name in self.unused_columns:
                is_filled = pc.not_equal(pc.utf8_trim_whitespace(column.cast(pa.string())), "")
                codes = is_filled.cast(pa.int8()).combine_chunks()
                column = pa.DictionaryArray.from_arrays(codes, PLACEHOLDERS)
            elif name in self.text_columns:
                column = column.cast(pa.string())
            elif all(len(chunk.dictionary) < 128 for chunk in column.chunks):
                column = column.cast(_SMALL_DICTIONARY_TYPE)
            columns[name] = column
        return pa.table(columns)

    def _read_cells(self, text: bytes, first_line: int) -> tuple[pa.Table, list[csv.InvalidRow]]:
        """The cells, and the skipped rows of another width."""
        layout = self.layout
        names = make_column_names(layout.header or [""] * layout.width)
        plain_names = {*self.unused_columns, *self.text_columns}
        types = {name: pa.string() if name in plain_names else _DICTIONARY_TYPE for name in names}
        skipped_rows: list[csv.InvalidRow] = []
        invalid_rows: list[csv.InvalidRow] = []

        def handle_invalid_row(row: csv.InvalidRow) -> str:
            values = [value for value in row.text.split(layout.separator) if value.strip()]
            is_non_data = "\n" not in row.text and (len(values) < 2 or COMMENT_LINE.match(row.text))
            (skipped_rows if is_non_data else invalid_rows).append(row)
            return "skip" if is_non_data else "error"

        # Rows have numbers only without Arrow's threads.
        read_options = csv.ReadOptions(
            column_names=names, use_threads=False, block_size=len(text) + 1024
        )
        parse_options = csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=b'"' in text,
            ignore_empty_lines=False,
            invalid_row_handler=handle_invalid_row,
        )
        convert_options = csv.ConvertOptions(column_types=types, check_utf8=False)
        try:
            cells = csv.read_csv(
                pa.BufferReader(text), read_options, parse_options, convert_options
            )
        except pa.ArrowInvalid:
            if not invalid_rows:
                raise InputError(
                    f"{self.source} has a quote that is never closed. Remove it."
                ) from None
            raise self._make_width_error(text, first_line, invalid_rows[0]) from None
        return cells, skipped_rows

    def _make_width_error(self, text: bytes, first_line: int, row: csv.InvalidRow) -> InputError:
        match = re.search(b"(?m)^%b$" % re.escape(row.text.encode()), text)
        line = first_line + (text.count(b"\n", 0, match.start()) if match else row.number - 1)
        column = min(row.actual_columns, row.expected_columns) + 1
        advice = "Close its quote" if "\n" in row.text else "Correct the line"
        if not self.layout.header:
            advice += ", or pass --layout=lists if each line is a user and then their items"
        return InputError(
            f"{self.source}, line {line}, column {column}: {row.actual_columns} fields where "
            f"{row.expected_columns} are expected, in {row.text[:60]!r}. {advice}."
        )


def _normalize_separator(blocks: Iterator[bytes], separator: str) -> tuple[Iterator[bytes], str]:
    """Arrow splits at one character, and sees a quote only right after it."""
    if separator == "::":
        return (block.replace(b"::", b"\t") for block in blocks), "\t"
    if separator == WHITESPACE:
        return map(_collapse_whitespace, blocks), " "
    head, encoded = next(blocks), separator.encode()
    blocks = chain([head], blocks)
    if head.count(encoded, 0, 10_000) == head.count(encoded + b" ", 0, 10_001):
        blocks = (block.replace(encoded + b' "', encoded + b'"') for block in blocks)
    return blocks, separator


def _collapse_whitespace(text: bytes) -> bytes:
    text = text.replace(b"\t", b" ")
    while b"  " in text:
        text = text.replace(b"  ", b" ")
    return text.replace(b" \n", b"\n").replace(b"\n ", b"\n").strip(b" ")


def _concatenate_blocks(source: str, blocks: Iterable[_ParsedBlock], text_bytes: int) -> RawTable:
    chunks: dict[str, list[pa.Array]] = {}
    line_numbers, row_count, cell_bytes, parsed_bytes, skipped_row_count = [], 0, 0, 0, 0
    for block in blocks:
        for name in block.cells.column_names:
            chunks.setdefault(name, []).extend(block.cells[name].chunks)
        line_numbers.append(block.line_numbers)
        row_count, cell_bytes = row_count + len(block.cells), cell_bytes + block.cells.nbytes
        parsed_bytes += block.text_bytes
        skipped_row_count += block.skipped_row_count
        growth = max(text_bytes / max(parsed_bytes, 1), 1)
        check_reading_memory(source, row_count * growth, cell_bytes * (growth - 1))
    columns = {name: _convert_to_series(chunks.pop(name)) for name in list(chunks)}
    pa.default_memory_pool().release_unused()
    starts = list(accumulate(map(len, line_numbers), initial=0))

    def get_line_number(row: int) -> int:
        index = bisect_right(starts, row) - 1
        return line_numbers[index][row - starts[index]]

    table = RawTable(source, pd.DataFrame(columns, copy=False), get_row_number=get_line_number)
    table.dropped[NON_DATA_REASON] += skipped_row_count
    return table


def _convert_to_series(chunks: list[pa.Array]) -> pd.Series:
    if chunks and pa.types.is_dictionary(chunks[0].type):
        chunks = [chunk.cast(_DICTIONARY_TYPE) for chunk in chunks]
    cells = pa.chunked_array(chunks, None if chunks else pa.string())
    return cells.to_pandas(types_mapper={pa.string(): TEXT}.get)
