"""Reads a database or S3 through a temporary copy, with the readers of local files."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pyarrow import parquet

from ns4ar_tf.connectors import databases
from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.files import read_file
from ns4ar_tf.data.readers.parquet import read_parquet
from ns4ar_tf.data.readers.raw_table import RawTable, make_column_names
from ns4ar_tf.data.readers.rows import read_rows
from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.urls import S3, Url

type PathReader = Callable[[str, ReadContext], tuple[str, list[Dataset]]]


def read_remote_log(
    url: Url, context: ReadContext, read_path: PathReader
) -> tuple[str, list[Dataset]]:
    """The name and the chunks of the log at `url`. `read_path` reads the copy of an S3 path."""
    if url.scheme != S3:
        chunks = read_rows([_read_database(url, context)], context)
        name = url.parameters.get("table") or Path(url.path).stem or url.scheme
        # As from a Parquet file, Python callers get the ids back as text.
        return name, [replace(chunk, integer_users=False, integer_items=False) for chunk in chunks]
    with _download_objects(url) as (path, restore_urls):
        name, chunks = read_path(str(path), context)
    for index, chunk in enumerate(chunks):
        reports = tuple(
            replace(r, source=restore_urls(r.source), notes=list(map(restore_urls, r.notes)))
            for r in chunk.reports
        )
        chunks[index] = replace(chunk, name=restore_urls(chunk.name), reports=reports, files=())
    return name, chunks


def read_remote_table(url: Url, context: ReadContext) -> RawTable:
    """The cells of the one table, query or object at `url`."""
    if url.scheme != S3:
        return _read_database(url, context)
    with _download_objects(url) as (path, _):
        return replace(read_file(path, context), source=str(url), path=None)


def _read_database(url: Url, context: ReadContext) -> RawTable:
    """Spools the rows to Parquet, whose reader checks the memory and skips unused columns."""
    with tempfile.TemporaryFile() as file:
        with databases.open_reader(url, context.settings.query) as reader:
            names = make_column_names(reader.schema.names)
            schema = reader.schema.empty_table().rename_columns(names).schema
            with parquet.ParquetWriter(file, schema) as writer:
                for batch in reader:
                    writer.write_batch(batch.rename_columns(names))
        return replace(read_parquet(str(url), file, context), path=databases.get_sqlite_path(url))


@contextmanager
def _download_objects(url: Url) -> Iterator[tuple[Path, Callable[[str], str]]]:
    """Yields a temporary copy of `url`, and a function that turns its paths in a text into URLs."""
    from ns4ar_tf.connectors.object_store import download_objects

    with tempfile.TemporaryDirectory() as root:

        def restore_urls(text: str) -> str:
            return text.replace(f"{root}{os.sep}", f"{S3}://")

        try:
            yield download_objects(url, Path(root)), restore_urls
        except InputError as error:
            raise InputError(restore_urls(str(error))) from None
