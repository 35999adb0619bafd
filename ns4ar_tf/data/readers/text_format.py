"""Infers the separator, header and layout of a text file from its first lines."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.invalid_rows import COMMENT_LINE, find_majority_pattern, get_id_pattern
from ns4ar_tf.data.readers.names import find_column, find_id_columns, find_standard_columns
from ns4ar_tf.data.schema import ID_ROLES, get_column_flag
from ns4ar_tf.errors import InputError

SEPARATORS = ("\t", "::", ";", ",", "|")
WHITESPACE = " "  # the fallback separator: any run of spaces and tabs
DATE_OR_TIME = re.compile(r"\b\d\d?:\d\d:\d\d|^\d{4}-\d\d-\d\d\b")
OPEN_QUOTE = re.compile(r'(?:^|[,;\t|] ?)"(?:[^"]|"")*+\Z')

type Rows = dict[int, list[str]]  # fields by line index


@dataclass(frozen=True)
class TextFormat:
    separator: str
    first_line: int  # the index of the first line of data
    title_line_count: int
    header: list[str] | None
    width: int
    has_lists: bool


def infer_format(source: str, lines: list[str], context: ReadContext) -> TextFormat:
    """The format of `source`, of which `lines` are the first."""
    lines = _join_quoted_lines(lines)
    separator = _infer_separator(lines)
    rows = {index: _split_fields(line, separator) for index, line in enumerate(lines)}
    rows = {index: row for index, row in rows.items() if sum(map(bool, row)) > 1}
    header_line = _find_named_header(rows, context)
    rows = {
        i: row for i, row in rows.items() if i == header_line or not COMMENT_LINE.match(lines[i])
    }
    if not rows:
        raise InputError(
            f"{source} has no line with two fields, such as a user and an item. "
            "Separate them by a comma, semicolon, tab, bar or space."
        )
    if header_line is None:
        header_line, first_line = _find_data_start(source, rows, context)
    header = None if header_line is None else rows[header_line]
    if header_line is not None:
        first_line = header_line + 1 + lines[header_line].count("\n")
    body = [row for index, row in rows.items() if index >= first_line]
    width = _count_modal_width(body)[0]
    if header:
        header = header[1:] if header[0] == "#" and len(header) > width else header
        named_width = max(position for position, name in enumerate(header, 1) if name)
        # Rows may end in bare separators, but a value beyond the header shifts the columns.
        if width < named_width or any(any(row[len(header) :]) for row in body if len(row) == width):
            width = named_width
        header = (header + [""] * width)[:width]
    has_lists = context.settings.layout == "lists" and not (header and context.schema)
    if context.settings.layout == "auto" and not header:
        has_lists = _are_lists(body, separator, bool(context.schema and context.schema.has_lists))
    if has_lists and 2 * sum(any(map(DATE_OR_TIME.search, row)) for row in body) > len(body):
        raise InputError(f"{source} holds dates, which lists cannot. Pass --layout=table.")
    title_count = sum(bool(line.strip()) for line in lines[:first_line]) - bool(header)
    return TextFormat(separator, first_line, title_count, header, width, has_lists)


def _join_quoted_lines(lines: list[str]) -> list[str]:
    """Moves the rest of a quoted cell with line breaks to its first line. Indices do not change."""
    lines = list(lines)
    for start in range(len(lines)):
        if lines[start].count('"') % 2 and OPEN_QUOTE.search(lines[start]):
            end = next((i for i in range(start + 1, len(lines)) if lines[i].count('"') % 2), start)
            lines[start : end + 1] = ["\n".join(lines[start : end + 1])] + [""] * (end - start)
    return lines


def _split_fields(line: str, separator: str) -> list[str]:
    if separator == "::":
        return line.split(separator)
    line = " ".join(line.split()) if separator == WHITESPACE else line.replace("\n", " ")
    line = line[: csv.field_size_limit()].replace("\0", "")
    fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [field.strip() for field in fields]


def _count_modal_width(rows: list[list[str]]) -> tuple[int, int]:
    """The most frequent number of fields, and how many `rows` have it."""
    return Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)


def _infer_separator(lines: list[str]) -> str:
    """Of the separators on most `lines`, the one that gives most of them the same width."""
    lines = [line.strip(" ") for line in lines if line.strip() and not COMMENT_LINE.match(line)]
    agreement = {}
    for separator in SEPARATORS:
        rows = [_split_fields(line, separator) for line in lines if separator in line]
        rows = [row for row in rows if len(row) > 1]
        if rows and 2 * len(rows) >= len(lines):
            agreement[separator] = _count_modal_width(rows)[1]
    return max(agreement, key=agreement.__getitem__, default=WHITESPACE)


def names_id_column(row: list[str], role: str, context: ReadContext) -> bool:
    """Whether `row` has a name for the id `role`: a standard one, or one that `context` gives."""
    schema = context.schema
    references = [get_column_flag(context.settings, role), schema and schema.roles.get(role)]
    if any(name and not name.isdigit() and find_column(name, row) for name in references):
        return True
    return bool((find_id_columns if context.entity else find_standard_columns)(row, role))


def _find_named_header(rows: Rows, context: ReadContext) -> int | None:
    """The index of the first row that names each id column, if it is near the top."""
    roles = [context.entity] if context.entity else ID_ROLES
    for index, row in list(rows.items())[:30] if context.settings.header != "no" else ():
        if all(names_id_column(row[:200], role, context) for role in roles):
            return index
        if context.entity and len(row) == _count_modal_width([*rows.values()])[0]:
            break  # further down, a single cell such as `ID` or `member` is data
    return None


def _find_data_start(source: str, rows: Rows, context: ReadContext) -> tuple[int | None, int]:
    """The index of a header with non-standard names, if there is one, and of the first data row."""
    patterns = [find_majority_pattern([row[i] for row in rows.values()]) for i in (0, 1)]

    def is_data(row: list[str]) -> bool:
        matches = None in patterns or any(get_id_pattern(row[i]) == patterns[i] for i in (0, 1))
        return matches and not row[0].endswith(":")

    first = next((index for index, row in rows.items() if is_data(row)), min(rows))
    above = [i for i, row in rows.items() if i < first and len(row) == len(rows[first])]
    top, others = rows[first], [row for index, row in rows.items() if index > first]
    header = context.settings.header
    if header == "no" or (header == "auto" and context.schema and not context.schema.has_header):
        return None, first
    if above and (header == "yes" or above[-1] == first - 1):
        return above[-1], first
    if header == "auto":
        recurs = any(row[0] == top[0] or row[1] == top[1] for row in others)
        is_named = any(names_id_column(top, role, context) for role in ID_ROLES)
        if not is_named and (recurs or re.search(r"\d", "".join(top))):
            return None, first
        if (context.settings.user_column or "").isdigit():
            raise InputError(
                f"{source}, line {first + 1} could be a header or data. "
                "Say which with --header=yes or --header=no."
            )
    return first, first + 1


def _are_lists(body: list[list[str]], separator: str, are_expected: bool) -> bool:
    """Lists differ in length. A table with a few invalid rows must not be taken for them."""
    width, count = _count_modal_width(body)
    if separator not in (WHITESPACE, "\t") or any(" " in field for row in body for field in row):
        return False
    return are_expected or count < (len(body) if width > 4 else 0.75 * len(body))
