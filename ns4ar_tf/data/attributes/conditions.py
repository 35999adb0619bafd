"""Filters on an attribute table's columns: `genres=Comedy`, `price<5`, `added>=2024-02-01`."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ns4ar_tf.data.attributes.column import Column, parse_tag, split_tags
from ns4ar_tf.data.validation import DAY_SECONDS
from ns4ar_tf.errors import InputError

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(!=|<=|>=|==?|<|>)\s*([^<>=\s].*)")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d.*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Condition:
    """A column name, an operator, and a value that may list alternatives, as in `Comedy|Drama`."""

    column: str
    operator: str
    value: str

    def evaluate(self, column: Column) -> tuple[np.ndarray, list[str]]:
        """The mask of the rows of `column` that pass, and a condition for each value none has."""
        if compare := COMPARISONS.get(self.operator):
            values, masks = [self.value], [self._compare(column, compare)]
        else:
            values = [value.strip() for value in self.value.split("|") if value.strip()]
            masks = [_match_value(column, value) for value in values]
        pairs = zip(values, masks, strict=True)
        unmatched = [self.column + self.operator + value for value, mask in pairs if not mask.any()]
        mask = np.any(masks, axis=0)
        return ~mask if self.operator == "!=" else mask, unmatched

    def _compare(self, column: Column, compare: Callable) -> np.ndarray:
        if dates := _parse_dates(column, self.value.strip()):
            kind, (cells, bound) = "unambiguous dates", dates
        else:
            kind, cells, bound = "plain numbers", column.numbers, _parse_number(self.value)
        if np.isnan(bound):
            expected = "a plain number or a date such as 2024-01-31"
            raise InputError(f"{self.operator} needs {expected}, not {self.value!r}.")
        if (is_invalid := np.isnan(cells) & (column.cells != "")).any():
            raise InputError(
                f"{self.operator}{self.value} compares {kind}, and the column {column.name!r} "
                f"holds {column.cells[is_invalid][0][:40]!r}. Make its cells {kind} or empty."
            )
        return compare(cells, bound)


def parse_condition(text: str) -> Condition:
    """The condition that `text` spells. Raises `InputError` if it is none."""
    match = CONDITION.fullmatch(str(text))
    if not (match and split_tags(match[3])):
        raise InputError(
            f"{text!r} is not a condition. Write a column, one of = != < <= > >=, and a value, "
            "as in genres=Comedy or price<5."
        )
    return Condition(*match.groups())


def _match_value(column: Column, value: str) -> np.ndarray:
    is_selected = np.zeros(len(column.tag_indices), np.float32)
    if (index := column.tag_indices.get(parse_tag(split_tags(value)[0]))) is not None:
        is_selected[index] = 1
    mask = column.tag_matrix @ is_selected > 0
    dates = _parse_dates(column, value)
    return mask | (dates[0] == dates[1]) if dates else mask


def _parse_dates(column: Column, value: str) -> tuple[np.ndarray, float] | None:
    """The timestamps of `column` and of `value`, if it is a date. A bare date is a whole day."""
    if not (match := ISO_DATE.fullmatch(value)):
        return None
    timestamp = Column("", np.array([value], object)).timestamps[0]
    cells = column.timestamps
    return cells if match[1] else cells // DAY_SECONDS * DAY_SECONDS, timestamp


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan
