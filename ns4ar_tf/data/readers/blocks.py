"""Divides a text stream into blocks of whole lines or of whole CSV records."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TextIO

BLOCK_SIZE = 1 << 23  # in characters
HEAD_LINES = 200
_MAX_RECORD_BYTES = 1 << 24  # a longer record is a quote that is never closed
_TAIL_BYTES = 1 << 16


def read_line_blocks(stream: TextIO) -> Iterator[bytes]:
    """`stream` as UTF-8, without a byte order mark. The first block has the first HEAD_LINES."""
    text = "".join(islice(stream, HEAD_LINES)).removeprefix("\ufeff")
    while text := text + stream.read(BLOCK_SIZE) + stream.readline():
        yield text.encode()
        text = ""


def join_quoted_records(blocks: Iterable[bytes], separator: str) -> Iterator[bytes]:
    """The line `blocks`, divided so that no quoted cell of `separator`-delimited text is cut."""
    delimiters = re.escape(separator).encode() + rb"\n"
    cell = rb'(?:"(?:[^"]++|"")*+"|(?!"))[^%b]*+' % delimiters
    records = re.compile(rb"(?:(?:%b%b)*+%b\n)*+" % (cell, re.escape(separator).encode(), cell))
    # After such a quote no cell is open, whatever came before. That spares a scan of the block.
    cell_end = re.compile(rb'[^"%b]"[%b]' % (delimiters, delimiters))
    remainder = b""
    for block in blocks:
        text = remainder + block
        end = len(text)
        if b'"' in text and len(remainder) < _MAX_RECORD_BYTES:
            anchor = cell_end.search(text, max(end - _TAIL_BYTES, 0))
            end = _find_end(records, text, anchor.end()) if anchor else 0
            if not anchor or end == anchor.end():
                end = _find_end(records, text, 0)
        if end:
            yield text[:end]
        remainder = text[end:]
    if remainder:
        yield remainder


def _find_end(records: re.Pattern[bytes], text: bytes, start: int) -> int:
    match = records.match(text, start)
    assert match is not None  # the pattern matches the empty string
    return match.end()
