"""Writes the batches of a recommendation table to a file, a directory, S3 or a database."""

import csv
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO, TYPE_CHECKING, Any, TextIO

from ns4ar_tf.data.ids import are_canonical_integers
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence import outputs, ownership, storage
from ns4ar_tf.persistence.manifest import Manifest
from ns4ar_tf.serving.batch import Columns, RecommendationStream
from ns4ar_tf.serving.options import OptionType, get_option_specs
from ns4ar_tf.utils.progress import logger
from ns4ar_tf.utils.spreadsheets import escape_csv_formulas
from ns4ar_tf.utils.urls import S3, Url, parse_if_url, parse_location

if TYPE_CHECKING:
    import pyarrow as pa

MIN_PART_ROWS = 5_000_000  # a part ends with the batch that reaches this count
SUCCESS_MARKER = "_SUCCESS"  # as Spark and Hadoop write it, after the last part
# The options in which text names a file or a URL, and not an id.
_LOCATION_TYPES = (
    OptionType.HISTORIES,
    OptionType.PAIRS,
    OptionType.ATTRIBUTES,
    OptionType.ITEM_ROWS,
)


def write_table(
    make_stream: Callable[[], RecommendationStream],
    out: str | Path | None,
    inputs: Iterable[str | Path | Url] = (),
) -> None:
    """Streams one table to `out`, which keeps its content until the table is complete.

    Args:
        make_stream: Returns the table's lists. Called once `out` is known to be writable.
        out: A .csv or .parquet file or a directory for Parquet parts, each local or on S3; the
            URL of a database's table; or None for standard output.
        inputs: What the command reads, which `out` must not replace.
    """
    if out is None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # ids stay exact on any console
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        _write_csv(_escape_formulas(make_stream().iter_columns(), ["title"]), sys.stdout)
        return
    target, inputs = parse_if_url(os.fspath(out)), list(inputs)
    if isinstance(target, Url) and any(map(target.has_same_location, inputs)):
        raise InputError(f"{target} is an input of this command. Write somewhere else.")
    input_paths = [path for path in inputs if not isinstance(path, Url)]
    if isinstance(target, Url) and target.scheme != S3:
        _write_database(make_stream, target)
    elif (suffix := _get_file_suffix(target)) is None:
        with _replace_parts(target, input_paths) as directory:
            _write_parts(make_stream(), directory)
    else:
        with _replace_file(target, input_paths) as path:
            if suffix == ".parquet":
                _write_parquet(_iter_arrow_tables(make_stream()), path)
            else:
                names = ["user", "query", "item", "title"]
                with path.open("w", encoding="utf-8", newline="") as file:
                    _write_csv(_escape_formulas(make_stream().iter_columns(), names), file)


def find_inputs(options: Any) -> list[Path | Url]:
    """The files and URLs that `options` names, as `inputs` for `write_table`."""
    inputs: list[Path | Url] = []
    for name, spec in get_option_specs(type(options)).items():
        value = getattr(options, name)
        if isinstance(value, Path | Url):
            inputs.append(value)
        elif isinstance(value, str) and spec.type in _LOCATION_TYPES:
            inputs.append(parse_location(value))
    return inputs


def _get_file_suffix(target: str | Url) -> str | None:
    """The format of the file `target`, or None if `target` is a directory."""
    name = target.path or "/" if isinstance(target, Url) else target
    suffix = PurePath(name).suffix.lower()
    is_directory = isinstance(target, str) and storage.expand_path(target).is_dir()
    if name and (not suffix or name.endswith(("/", os.sep)) or (is_directory and suffix != ".csv")):
        return None
    if suffix not in (".csv", ".parquet"):
        raise InputError(f"--out={target} should end in .csv or .parquet, or in / for a directory.")
    return suffix


def _replace_file(target: str | Url, inputs: outputs.Inputs) -> AbstractContextManager[Path]:
    if isinstance(target, str):
        return outputs.replace_output_file(target, inputs, ownership.is_recommendations_file)
    from ns4ar_tf.connectors import object_store

    return object_store.replace_object(target)


def _replace_parts(target: str | Url, inputs: list[str | Path]) -> AbstractContextManager[Path]:
    if isinstance(target, str):
        return _replace_local_parts(storage.expand_path(target), inputs)
    from ns4ar_tf.connectors import object_store

    return object_store.replace_parts(target, SUCCESS_MARKER)


@contextmanager
def _replace_local_parts(path: Path, inputs: list[str | Path]) -> Iterator[Path]:
    """Yields a directory whose files replace the parts in `path` if the block succeeds."""
    if any(storage.expand_path(name).resolve() == path.resolve() for name in inputs):
        raise InputError(f"{path} is an input of this command. Write somewhere else.")
    with outputs.lock_output_directory(path, [SUCCESS_MARKER]) as directory:
        # A reader of the directory takes every Parquet file, and a run has its own manifest.
        names = {*Manifest.read(path).digests, *(part.name for part in path.glob("*.parquet"))}
        parts = sorted(names - {SUCCESS_MARKER})
        for name in parts:
            if not ownership.PART_NAME.fullmatch(name):
                raise InputError(f"{path} holds {name}. Give the lists a directory of their own.")
            outputs.check_replaceable(path / name, inputs, ownership.is_managed_file)
        removed = [SUCCESS_MARKER]
        with directory.commit_files(SUCCESS_MARKER, remove=removed) as staging:
            yield staging
            removed += [name for name in parts if not (staging / name).exists()]


def _write_database(make_stream: Callable[[], RecommendationStream], url: Url) -> None:
    """Ranks into a temporary file first, so that the transaction is short."""
    import pyarrow as pa
    from pyarrow import parquet

    from ns4ar_tf.connectors import databases

    databases.check_replaceable(url)
    with tempfile.TemporaryFile() as spool:
        _write_parquet(_iter_arrow_tables(make_stream()), spool)
        with parquet.ParquetFile(spool, pre_buffer=False) as file:
            rows = pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches())
            databases.replace_table(url, rows)


def _escape_formulas(batches: Iterable[Columns], column_names: list[str]) -> Iterator[Columns]:
    total_count = 0
    for batch in batches:
        if text_columns := {name: batch[name] for name in column_names if name in batch}:
            import pandas as pd

            escaped, formula_count = escape_csv_formulas(pd.DataFrame(text_columns))
            batch = batch | {name: escaped[name].to_numpy() for name in text_columns}
            total_count += formula_count
        yield batch
    if total_count:
        logger.warning(
            "A spreadsheet would run %d cells as formulas, so they start with an apostrophe. "
            "A .parquet file has the exact text.",
            total_count,
        )


def _write_csv(batches: Iterable[Columns], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    for index, batch in enumerate(batches):
        if index == 0:
            writer.writerow(batch)
        columns = batch | {"score": batch["score"].astype(str)}  # float32's shortest digits
        writer.writerows(zip(*(column.tolist() for column in columns.values()), strict=True))


def _write_parts(stream: RecommendationStream, directory: Path) -> None:
    """Writes whole batches to each part, so that no list spans two."""
    tables = _iter_arrow_tables(stream)

    def iter_part(first_table: pa.Table) -> Iterator[pa.Table]:
        yield first_table
        row_count = len(first_table)
        while row_count < MIN_PART_ROWS and (table := next(tables, None)) is not None:
            yield table
            row_count += len(table)

    for index, table in enumerate(tables):
        _write_parquet(iter_part(table), directory / f"part-{index:05}.parquet")
    (directory / SUCCESS_MARKER).touch()


def _write_parquet(tables: Iterable[pa.Table], file: Path | IO[bytes]) -> None:
    from pyarrow import parquet

    with ExitStack() as stack:
        writer = None
        for table in tables:
            writer = writer or stack.enter_context(parquet.ParquetWriter(file, table.schema))
            writer.write_table(table)


def _iter_arrow_tables(stream: RecommendationStream) -> Iterator[pa.Table]:
    import pyarrow as pa

    integer_dtypes = dict.fromkeys(_find_integer_columns(stream), "int64")
    for frame in stream.iter_frames():
        # Arrow would infer the null type for an empty object column.
        dtypes = {name: "string" for name in frame if frame[name].dtype == object}
        yield pa.Table.from_pandas(frame.astype(dtypes | integer_dtypes), preserve_index=False)


def _find_integer_columns(stream: RecommendationStream) -> list[str]:
    """The id columns that were integers in the log, and whose every possible id is an int64."""
    vocabularies = {stream.query_column: stream.query_ids, stream.items.kind: stream.items}
    return [
        name
        for name, vocabulary in vocabularies.items()
        if vocabulary.kind in stream.integer_id_roles
        and are_canonical_integers(vocabulary.ids)
        and all(-(2**63) <= int(text) < 2**63 for text in vocabulary.ids)
    ]
