"""Reads and replaces tables of PostgreSQL and SQLite through ADBC."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence.storage import expand_path
from ns4ar_tf.utils.extras import require_extra
from ns4ar_tf.utils.urls import POSTGRESQL, Url

LOCK_TIMEOUT_SECONDS = 60
_MARKER = "Written by ns4ar, format 1"  # stored tables have it, followed by their columns
_SQL_TYPES = {pa.int64(): "bigint", pa.float32(): "real", pa.large_string(): "text"}

type ColumnTypes = dict[str, str]  # the SQL type by column name


def get_sqlite_path(url: Url) -> Path | None:
    """The file of the database at `url`, or None if a server holds it."""
    return None if url.scheme == POSTGRESQL else expand_path(url.path)


@contextmanager
def open_reader(url: Url, query: str | None = None) -> Iterator[pa.RecordBatchReader]:
    """Yields the rows of the table or query in `url`, or else of `query`. It cannot write."""
    given = [text for text in (*map(url.parameters.get, ("table", "query")), query) if text]
    if len(given) != 1:
        raise InputError(
            f"{url} needs exactly one of ?table=NAME, ?query=SQL and, for a log, --query=SQL."
        )
    with _connect(url, read_only=True) as database:
        query = f"SELECT * FROM {database.table}" if url.parameters.get("table") else given[0]
        subquery = f"({query.strip().rstrip(';')}\n)"  # the line break ends a trailing comment
        statement = f"SELECT * FROM {subquery} AS ns4ar_source LIMIT 0"
        schema = database.cursor.execute(statement).fetch_arrow_table().schema
        aliases = [f"c{index}" for index in range(len(schema))]  # the names need not be unique
        prefix = f"WITH ns4ar_source({', '.join(aliases)}) AS {subquery}"
        expressions = database.make_column_expressions(prefix, aliases, schema)
        named = zip(expressions, schema.names, strict=True)
        columns = ", ".join(f"{expression} AS {_quote(name)}" for expression, name in named)
        database.cursor.execute(f"{prefix} SELECT {columns} FROM ns4ar_source")
        with database.cursor.fetch_record_batch() as reader:
            yield reader


def check_replaceable(url: Url) -> None:
    """Raises InputError unless `url` names a table that is absent or that this package wrote."""
    if not url.parameters.get("table") or "query" in url.parameters:
        raise InputError(f"{url} should name the table to write, as in ?table=recommendations.")
    if (path := get_sqlite_path(url)) is None or path.exists():
        with _connect(url, read_only=False) as database:
            database.get_managed_columns()


def replace_table(url: Url, rows: pa.RecordBatchReader) -> None:
    """Replaces the table at `url` with `rows` in one transaction, if this package wrote it.

    A table that already has the columns of `rows` keeps its indexes, grants and views.
    """
    columns = {field.name: _SQL_TYPES[field.type] for field in rows.schema}
    with _connect(url, read_only=False) as database:
        database.lock_table()
        stored_columns = database.get_managed_columns()
        if stored_columns == columns:
            database.cursor.execute(f"DELETE FROM {database.table}")
        else:
            if stored_columns:
                database.cursor.execute(f"DROP TABLE {database.table}")
            database.create_table(columns)
        database.cursor.adbc_ingest(
            database.table_name, rows, "append", db_schema_name=database.schema_name
        )
        database.cursor.connection.commit()


@dataclass
class _Database:
    """An open transaction, and the table that `url` names. A subclass has the SQL dialect."""

    url: Url
    cursor: Any
    table_name: str = ""
    schema_name: str | None = None

    @property
    def table(self) -> str:
        """The table's quoted name."""
        return ".".join(map(_quote, filter(None, [self.schema_name, self.table_name])))

    def get_managed_columns(self) -> ColumnTypes:
        """The table's columns, if it exists. Raises InputError unless this package wrote it."""
        rows = self.describe_table()
        columns = {name: sql_type.lower() for name, sql_type, _ in rows}
        if rows and _make_comment(columns) not in (rows[0][2] or ""):
            raise InputError(
                f"{self.url} exists, and ns4ar did not write it, or its columns have been changed. "
                "Name another table."
            )
        return columns

    def begin_transaction(self, read_only: bool) -> None:
        """Configures the transaction, and resolves the table's name."""
        raise NotImplementedError

    def describe_table(self) -> list[tuple[str, str, str | None]]:
        """Each column's name and type, with text that includes the table's comment."""
        raise NotImplementedError

    def lock_table(self) -> None:
        """Waits for any other `replace_table`, and excludes it until the transaction ends."""
        raise NotImplementedError

    def create_table(self, columns: ColumnTypes) -> None:
        """Creates the table, with the comment that marks it as this package's."""
        raise NotImplementedError

    def make_column_expressions(
        self, prefix: str, aliases: list[str], schema: pa.Schema
    ) -> list[str]:
        """SQL for each column, which is cast to text if the driver would not convert it exactly.

        Args:
            prefix: A WITH clause that defines the rows as `ns4ar_source`.
            aliases: The names of its columns.
            schema: The driver's types for them.
        """
        raise NotImplementedError


class _Postgres(_Database):
    def begin_transaction(self, read_only: bool) -> None:
        self.cursor.execute(f"SET lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'")
        self.cursor.execute("SET client_encoding = 'UTF8'")
        self.cursor.execute("SET client_min_messages = error")  # libpq prints notices
        schema_name, _, self.table_name = self.url.parameters.get("table", "").rpartition(".")
        self.schema_name = schema_name or None
        if read_only:
            self.cursor.execute("SET TRANSACTION READ ONLY")
        elif not schema_name:  # otherwise the search path could find one table and create another
            self.schema_name = self.cursor.execute("SELECT current_schema()").fetchone()[0]

    def describe_table(self) -> list[tuple[str, str, str | None]]:
        query = """
            SELECT attname::text, format_type(atttypid, atttypmod),
                obj_description(attrelid, 'pg_class')
            FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
            ORDER BY attnum
        """
        return self.cursor.execute(query, [self.table]).fetchall()

    def lock_table(self) -> None:
        # Unlike LOCK TABLE, this also works before the table exists.
        self.cursor.execute("SELECT 1 FROM pg_advisory_xact_lock(hashtext($1))", [self.table])
        self.cursor.fetchall()

    def create_table(self, columns: ColumnTypes) -> None:
        self.cursor.execute(f"CREATE TABLE {self.table} ({_format_columns(columns)})")
        self.cursor.execute(f"COMMENT ON TABLE {self.table} IS '{_make_comment(columns)}'")

    def make_column_expressions(
        self, prefix: str, aliases: list[str], schema: pa.Schema
    ) -> list[str]:
        expressions = []
        for alias, field in zip(aliases, schema, strict=True):
            is_list = pa.types.is_list(field.type)
            value_type = field.type.value_type if is_list else field.type
            if pa.types.is_primitive(value_type) and not pa.types.is_interval(value_type):
                expressions.append(alias)
            else:  # the driver returns the wire format of types such as uuid
                expressions.append(f"{alias}::text[]" if is_list else f"{alias}::text")
        return expressions


class _Sqlite(_Database):
    def begin_transaction(self, read_only: bool) -> None:
        self.cursor.execute(f"PRAGMA busy_timeout = {1000 * LOCK_TIMEOUT_SECONDS}")
        self.cursor.adbc_statement.set_options(**{"adbc.sqlite.query.batch_rows": "65536"})
        self.table_name = self.url.parameters.get("table", "")

    def describe_table(self) -> list[tuple[str, str, str | None]]:
        query = """
            SELECT info.name, info.type, sql FROM sqlite_master AS tables,
                pragma_table_info(tables.name) AS info
            WHERE tables.name = ? COLLATE NOCASE ORDER BY cid
        """
        return self.cursor.execute(query, [self.table_name]).fetchall()

    def lock_table(self) -> None:
        self.cursor.execute("ROLLBACK")  # the driver's transaction is a deferred one
        self.cursor.execute("BEGIN IMMEDIATE")

    def create_table(self, columns: ColumnTypes) -> None:
        comment = f"/* {_make_comment(columns)} */"  # SQLite stores the statement's text
        self.cursor.execute(f"CREATE TABLE {self.table} ({comment} {_format_columns(columns)})")

    def make_column_expressions(
        self, prefix: str, aliases: list[str], schema: pa.Schema
    ) -> list[str]:
        # Each cell has its own type, and the driver fails on one that its first batch lacked.
        tests = ", ".join(f"min(typeof({alias}) IN ('integer', 'null'))" for alias in aliases)
        are_integers = self.cursor.execute(f"{prefix} SELECT {tests} FROM ns4ar_source").fetchone()
        as_text = "iif(typeof({0}) = 'blob', lower(hex({0})), coalesce(CAST({0} AS TEXT), ''))"
        return [
            alias if is_integer else as_text.format(alias)
            for alias, is_integer in zip(aliases, are_integers, strict=True)
        ]


@contextmanager
def _connect(url: Url, read_only: bool) -> Iterator[_Database]:
    """Yields a transaction that is rolled back unless it is committed."""
    path = get_sqlite_path(url)
    parameters = {n: value for n, value in url.parameters.items() if n not in ("table", "query")}
    with require_extra("databases", f"A {url.scheme}:// URL"):
        if path:
            from adbc_driver_sqlite import dbapi
        else:
            from adbc_driver_postgresql import dbapi  # type: ignore[no-redef]
        from adbc_driver_manager import Error
    if not path:
        address = replace(url, parameters=parameters).reveal_credentials()
    elif parameters:
        raise InputError(f"{url} has the parameter {min(parameters)!r}. It takes table or query.")
    elif read_only and not path.is_file():
        raise InputError(f"There is no SQLite file {path}. An absolute path follows four slashes.")
    else:
        address = f"{path.resolve().as_uri()}?mode={'ro' if read_only else 'rwc'}"
    try:
        with dbapi.connect(address) as connection, connection.cursor() as cursor:
            database = (_Sqlite if path else _Postgres)(url, cursor)
            database.begin_transaction(read_only)
            yield database
    except (Error, OSError, pa.ArrowException) as error:
        reason = " ".join(str(error).replace(address, str(url)).split())
        raise InputError(
            f"{url} cannot be {'read' if read_only else 'written'}: {reason}"
        ) from None


def _quote(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def _format_columns(columns: ColumnTypes) -> str:
    return ", ".join(f"{_quote(name)} {sql_type}" for name, sql_type in columns.items())


def _make_comment(columns: ColumnTypes) -> str:
    return f"{_MARKER}: {', '.join(columns)}."
