"""Dispatches on the type of source that `load` accepts."""

import glob
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from scipy import sparse

from ns4ar_tf.data.dataset import Dataset, concatenate_datasets
from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.files import read_file, strip_compression_suffix
from ns4ar_tf.data.readers.paths import read_directory, read_files
from ns4ar_tf.data.readers.published import PUBLISHED_DATASETS, read_published
from ns4ar_tf.data.readers.raw_table import RawTable
from ns4ar_tf.data.readers.remote import read_remote_log
from ns4ar_tf.data.readers.rows import read_rows
from ns4ar_tf.data.schema import LogSchema
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.errors import InputError, make_unknown_name_error
from ns4ar_tf.persistence.storage import expand_path
from ns4ar_tf.utils.urls import S3, Url, parse_if_url


def read_source(source: Any, context: ReadContext) -> Dataset:
    """The events of `source`, with those of the impressions file that `context` names."""
    source = parse_if_url(source)
    if context.settings.query and not (isinstance(source, Url) and source.scheme != S3):
        raise InputError("--query needs a log that is a postgresql:// or sqlite:// URL.")
    try:
        if isinstance(source, Url):
            name, chunks = read_remote_log(source, context, _read_path)
        elif isinstance(source, str | os.PathLike):
            name, chunks = _read_path(os.fspath(source), context)
        else:
            name, chunks = _read_object(source, context)
        if context.settings.impressions:
            chunks += _read_impressions(context.settings, chunks[0].table.timestamps is not None)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return concatenate_datasets(name, chunks)


def _read_path(source: str, context: ReadContext) -> tuple[str, list[Dataset]]:
    if not source.strip():
        raise InputError("No data was named. Pass --data a file, a directory or a data set's name.")
    path = expand_path(source)
    if not path.exists():
        data_directory = expand_path(os.environ.get("NS4AR_DATA_DIR") or "data")
        if source in PUBLISHED_DATASETS:
            return source, read_published(data_directory / source, context)
        if matches := [Path(match) for match in glob.glob(str(path), recursive=True)]:  # noqa: PTH207
            root = next(parent for parent in path.parents if parent.is_dir())
            return root.resolve().name, read_directory(root, matches, context, is_glob=True)
        if (data_directory / path).exists():
            path = data_directory / path
        elif path.suffix or len(path.parts) > 1:
            raise InputError(f"There is no file or directory {source}.")
        else:
            names = [entry.name for entry in data_directory.glob("[!.]*") if entry.is_dir()]
            names += ["simulated", *PUBLISHED_DATASETS]
            raise make_unknown_name_error("data set", source, set(names))
    if path.is_dir():
        name = path.resolve().name.removesuffix(".parquet")
        return name, read_directory(path, list(path.iterdir()), context)
    return strip_compression_suffix(path).stem, read_rows([read_file(path, context)], context)


def _read_object(source: Any, context: ReadContext) -> tuple[str, list[Dataset]]:
    ids: list[Any]  # all users and all items, even those without events
    if isinstance(source, pd.DataFrame):
        return "DataFrame", read_rows([RawTable.from_frame("DataFrame", source)], context)
    if sparse.issparse(source) and source.ndim == 2:
        entries = source.tocoo(copy=True)
        entries.sum_duplicates()
        frame = pd.DataFrame({"user": entries.row, "item": entries.col, "rating": entries.data})
        frame = frame[entries.data != 0].dropna()  # to SciPy, a stored zero is no entry
        table, ids = RawTable.from_frame("matrix", frame, "entry"), [*map(range, source.shape)]
        if context.schema:  # the sign of an entry is its label
            context = replace(context, required_roles=context.required_roles - {"label"})
    # A caller who has a graph has imported NetworkX, which is slow to import for the others.
    elif "networkx" in sys.modules and isinstance(source, sys.modules["networkx"].Graph):
        from ns4ar_tf.data.graph import read_graph

        edges, *ids = read_graph(source)
        table = RawTable.from_frame("graph", pd.DataFrame(edges, dtype=object), "edge")
    else:
        raise InputError(
            f"Cannot load a {type(source).__name__}. Pass a path, a URL, a data set's name, a "
            "pandas DataFrame, a SciPy sparse matrix or a bipartite NetworkX graph."
        )
    # The columns were made here, so they say nothing about a later file.
    chunks = [replace(chunk, schema=None) for chunk in read_rows([table], context)]
    return table.source, [*chunks, Dataset.from_ids(*ids)]


def _read_impressions(settings: ReadSettings, has_times: bool) -> list[Dataset]:
    def read_path(source: str, context: ReadContext) -> tuple[str, list[Dataset]]:
        if not (path := expand_path(source)).exists():
            raise InputError(f"--impressions={settings.impressions} does not exist.")
        return path.name, read_rows(read_files(path, [path], context), context)

    context = ReadContext.from_schema(
        LogSchema.from_settings(settings), "impressions", ReadSettings()
    )
    if isinstance(source := parse_if_url(settings.impressions), Url):
        _, chunks = read_remote_log(source, context, read_path)
    else:
        _, chunks = read_path(source, context)
    if has_times and len(chunks[0].table) and chunks[0].table.timestamps is None:
        chunks[0].reports[0].notes.append("no times, so a split by time keeps later impressions")
    return chunks
