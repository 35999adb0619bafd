"""Opens one file, compressed or not, as a `RawTable`."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from ns4ar_tf.data.readers.blocks import read_line_blocks
from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.delimited import read_delimited
from ns4ar_tf.data.readers.parquet import read_parquet
from ns4ar_tf.data.readers.raw_table import TEXT, RawTable
from ns4ar_tf.errors import InputError

JSON_BATCH_SIZE = 100_000
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
UNSUPPORTED_SUFFIXES = {".xlsx", ".xls", ".ods", ".npz", ".npy", ".pkl", ".tar", ".tgz", ".feather"}


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files. Unpack it and name the log.")
        return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
    ".zip": _open_zip,
}


def strip_compression_suffix(path: Path) -> Path:
    """The file name of `path` without its compression suffix."""
    return Path(path.stem if path.suffix.lower() in DECOMPRESSORS else path.name)


def read_file(path: Path, context: ReadContext) -> RawTable:
    """The cells of the file at `path`."""
    if (suffix := strip_compression_suffix(path).suffix.lower()) in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path}: {suffix} files are not read. Save it as CSV or Parquet.")
    try:
        return replace(_parse_file(path, suffix, context), path=path)
    except UnicodeError:
        raise InputError(
            f"{path} is not {context.settings.encoding} text. Name its encoding with --encoding, "
            "such as cp1252 or utf-16."
        ) from None
    except READ_ERRORS as error:
        raise InputError(f"{path} cannot be read: {str(error).splitlines()[0]}") from None


def _parse_file(path: Path, suffix: str, context: ReadContext) -> RawTable:
    open_file = partial(DECOMPRESSORS.get(path.suffix.lower(), partial(open, mode="rb")), path)
    with open_file() if path.is_file() else io.BytesIO() as stream:  # a pipe is read only once
        signature = stream.read(16)
    if signature == b"SQLite format 3\0":
        raise InputError(f"{path} is a SQLite database. Pass sqlite:///{path}?table=NAME.")
    if suffix in (".parquet", ".pq") or (not suffix and signature.startswith(b"PAR1")):
        source = open_file() if path.suffix.lower() in DECOMPRESSORS else path
        return read_parquet(str(path), source, context)
    with io.TextIOWrapper(open_file(), context.settings.encoding) as stream:
        blocks = read_line_blocks(stream)
        head = [*islice(blocks, 2)]
        if not any(block.strip() for block in head):
            return RawTable(str(path), pd.DataFrame())
        if suffix in (".json", ".jsonl", ".ndjson") or head[0].startswith(b'{"'):
            return _read_json(str(path), chain(head, blocks), head[0].lstrip().startswith(b"["))
        return read_delimited(str(path), chain(head, blocks), path.stat().st_size, context)


def _read_json(source: str, blocks: Iterator[bytes], is_array: bool) -> RawTable:
    lines = (line for block in blocks for line in block.decode().removesuffix("\n").split("\n"))
    records_by_number = _parse_records(source, ["\n".join(lines)] if is_array else lines, is_array)
    frames = []
    for batch in batched(records_by_number, JSON_BATCH_SIZE, strict=False):
        numbers, records = map(list, zip(*batch, strict=True))
        nested = {key for record in records for key in record if type(record[key]) in (list, dict)}
        frame = pd.DataFrame(records, numbers, dtype=object)
        frames.append(frame.astype({key: TEXT for key in frame if key not in nested}))
    frame = pd.concat(frames) if frames else pd.DataFrame()
    return RawTable(source, frame, row_unit="record" if is_array else "line")


def _parse_records(
    source: str, lines: Iterable[str], is_array: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    # Numbers stay text, as a float would round a long id.
    decode = json.JSONDecoder(parse_int=str, parse_float=lambda n: n.removesuffix(".0")).decode
    for line, content in enumerate(lines, 1):
        if not content.strip():
            continue
        try:
            value = decode(content)
        except json.JSONDecodeError as error:
            location = f"{source}, line {line + error.lineno - 1}, column {error.colno}"
            raise InputError(f"{location}: not valid JSON Lines ({error.msg}).") from None
        for number, record in enumerate(value if is_array else [value], line):
            if not isinstance(record, dict):
                raise InputError(f'{source}, record {number}: expected {{"user": …, "item": …}}.')
            yield number, record
