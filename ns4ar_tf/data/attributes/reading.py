"""Reads an attribute table with the file readers of logs."""

import os
from typing import Any

import numpy as np
import pandas as pd

from ns4ar_tf.data.attributes.schema import AttributeSchema
from ns4ar_tf.data.attributes.table import AttributeTable
from ns4ar_tf.data.dataset import format_list
from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.files import read_file
from ns4ar_tf.data.readers.id_columns import encode_ids, normalize_id_column
from ns4ar_tf.data.readers.invalid_rows import drop_invalid_rows
from ns4ar_tf.data.readers.names import find_column, find_id_columns, find_standard_columns
from ns4ar_tf.data.readers.raw_table import RawTable, convert_to_text
from ns4ar_tf.data.readers.remote import read_remote_table
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence.storage import expand_path
from ns4ar_tf.utils.progress import logger
from ns4ar_tf.utils.urls import Url, parse_if_url


def read_attribute_table(
    source: Any, settings: ReadSettings, entity: str, schema: AttributeSchema
) -> AttributeTable:
    """Implements `AttributeTable.read`, which documents the parameters."""
    id_flag = getattr(settings, f"{entity}_table_id_column")
    if id_flag and not id_flag.isdigit() and id_flag == schema.id_column:
        id_flag = None  # the run's own flag, which the schema has resolved
    log_flag = getattr(settings, f"{entity}_column") or ""
    log_name = "" if log_flag.isdigit() else log_flag  # a position refers to the log
    references = [name for name in (id_flag, schema.id_column, log_name) if name]
    title_flag = settings.title_column if entity == "item" else None
    table = _read_raw_table(source, settings.encoding, entity, next(iter(references), ""))
    if table.frame.columns.empty:
        return _make_empty_table(table, entity, schema)
    for path in filter(None, [*references, title_flag]):
        table.expand_path(path)
    if schema.columns and not table.has_header:
        if len(table.frame.columns) != len(schema.columns):
            expected = format_list(list(schema.columns), 30)
            raise InputError(f"{table.source} needs a header, or the run's columns: {expected}.")
        table.frame.columns = list(schema.columns)
    names = list(table.frame)
    id_column = _find_id_column(table, entity, references, schema, bool(id_flag))
    title_column = title_flag and (
        find_column(title_flag, list(schema.columns)) or find_column(title_flag, names)
    )
    if title_flag and not title_column:
        problem = f"--title_column={title_flag} is not in {table.source}"
        raise InputError(f"{problem}, whose columns are {format_list(names, 30)}.")

    normalize_id_column(table, id_column)
    columns = {name: _format_cells(table.frame[name]) for name in names if name != id_column}
    is_padding = {name: _is_padding(table, name, cells) for name, cells in columns.items()}
    table.frame = table.frame.assign(**columns)
    drop_invalid_rows(table, {entity: id_column})
    attributes = [name for name in columns if not is_padding[name]]
    table.drop_rows(table.frame.duplicated([id_column, *attributes]).to_numpy(), "a repeated row")
    if table.frame.empty:
        return _make_empty_table(table, entity, schema)
    if not attributes:
        raise InputError(f"{table.source} needs ids, as in {id_column!r}, and a column about them.")
    if (is_repeated := table.frame[id_column].duplicated().to_numpy()).any():
        unique_columns = format_list([repr(n) for n in attributes if table.frame[n].is_unique], 20)
        table.reject_rows(
            is_repeated,
            id_column,
            f"is repeated in the id column, with other cells. Give each {entity} one row, and join "
            f"its tags with |; or name another id column with --{entity}_table_id_column"
            + (f", such as {unique_columns}." if unique_columns else "."),
        )
    ids, indices = encode_ids(table, id_column)
    for reason, count in (+table.dropped).items():
        logger.warning("%s: dropped %s × %s", table.source, f"{count:,}", reason)
    return AttributeTable(
        ids[indices],
        {name: table.frame[name].to_numpy(object) for name in attributes},
        (table.path.resolve(),) if table.path else (),
        entity,
        AttributeSchema(tuple(names), id_column, title_column, settings.date_order),
    )


def _make_empty_table(table: RawTable, entity: str, schema: AttributeSchema) -> AttributeTable:
    """Only a later table, which has the run's `schema`, may be without rows."""
    if not schema.id_column:
        raise InputError(f"{table.source} is empty. It needs a row for each {entity}.")
    files = (table.path.resolve(),) if table.path else ()
    return AttributeTable(np.zeros(0, object), {}, files, entity, schema)


def _read_raw_table(source: Any, encoding: str, entity: str, id_column: str) -> RawTable:
    if isinstance(source, pd.DataFrame):
        return RawTable.from_frame(f"The {entity} table", source)
    id_flag: dict[str, Any] = {f"{entity}_column": None if id_column.isdigit() else id_column}
    context = ReadContext(ReadSettings(encoding=encoding, layout="table", **id_flag), entity=entity)
    if isinstance(source := parse_if_url(source), Url):
        return read_remote_table(source, context)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"The {entity} table is a file, a URL or a DataFrame, not a {type(source).__name__}."
        )
    if not (path := expand_path(os.fspath(source))).exists():
        raise InputError(f"The {entity} table {source} does not exist.")
    return read_file(path, context)


def _find_id_column(
    table: RawTable,
    entity: str,
    references: list[str],
    schema: AttributeSchema,
    has_flag: bool,
) -> str:
    """By `references`, else by a standard name, else the first column of a first table."""
    names = list(table.frame)
    columns = [find_column(reference, names) for reference in references]
    is_flag_missing = has_flag and not columns[0]
    # A column that was an attribute in the run's table does not become the id.
    candidates = [name for name in names if name not in schema.columns]
    columns += find_id_columns(candidates, entity) + find_standard_columns(candidates, entity)
    columns += [] if schema.id_column else names[:1]
    if is_flag_missing or not any(columns):
        raise InputError(
            f"{table.source} has no id column {references[0]!r} among {format_list(names, 30)}. "
            f"Name it with --{entity}_table_id_column."
        )
    return next(filter(None, columns))


def _is_padding(table: RawTable, name: str, cells: pd.Series) -> bool:
    """Whether `name` is an unnamed column that is empty, or is the index that pandas wrote."""
    is_unnamed = name == str(table.frame.columns.get_loc(name) + 1)
    return is_unnamed and ((cells == "").all() or (table.has_header and name == "1"))


def _format_cells(cells: pd.Series) -> pd.Series:
    if cells.dtype == object or isinstance(cells.dtype, pd.ArrowDtype):
        cells = cells.astype(object).map(_join_tags)
    return convert_to_text(cells).str.strip().str.normalize("NFC")


def _join_tags(cell: Any) -> Any:
    return "|".join(map(str, cell)) if pd.api.types.is_list_like(cell) else cell
