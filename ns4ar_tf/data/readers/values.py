"""Parses the cells of label, rating and weight columns."""

import numpy as np
import pandas as pd

from ns4ar_tf.data import labels
from ns4ar_tf.data.dataset import format_list
from ns4ar_tf.data.readers.names import normalize_name
from ns4ar_tf.data.readers.raw_table import RawTable, convert_to_text, match_cells
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.data.table import CLICK, FIRST_CUSTOM_EVENT_TYPE, IMPRESSION
from ns4ar_tf.errors import InputError


def read_labels(
    table: RawTable, column: str, settings: ReadSettings
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's event type, and the names of the types besides clicks and impressions."""
    codes, values = table.factorize(column)
    keys = np.array([*map(labels.normalize_label, values.tolist()), ""], object)
    is_used = np.zeros(len(keys), bool)
    is_used[codes] = True
    used_keys = sorted(set(keys[is_used]) - {""})
    is_click = {key: labels.classify_label(key, settings) for key in used_keys}
    if labels.UNDO_EVENT_PATTERN.fullmatch(normalize_name(column)):  # 1 in `returned` is no click
        is_click = {k: bool(is_click[k]) if settings.click_events else None for k in used_keys}
    names = tuple(key for key in used_keys if is_click[key] is None)
    if is_used[keys == ""].any():
        advice = "If only an order's first line has one, name the orders with --basket_column."
        table.reject_rows((keys == "")[codes], column, f"is no label. Fill it in. {advice}")
    if names and not settings.click_events:
        problem = (
            f"is not known as a click or an impression (labels: {format_list(used_keys, 8)}). "
            "Correct it, or list the clicks with --click_events. If the column holds no labels, "
            "pass --label_column=none, and for grades --rating_column."
        )
        table.reject_rows(pd.Index(keys).isin(names)[codes], column, problem)
    if len(names) > labels.MAX_EVENT_NAMES:
        raise InputError(
            f"{table.source}: column {column!r} has {len(names):,} other event types; the limit "
            f"is {labels.MAX_EVENT_NAMES}. List some in --impression_events, or fix --label_column."
        )
    event_types = {key: CLICK if is_click[key] else IMPRESSION for key in used_keys}
    event_types |= {name: code for code, name in enumerate(names, FIRST_CUSTOM_EVENT_TYPE)}
    return np.array([event_types.get(key, CLICK) for key in keys], np.uint8)[codes], names


def read_ratings(table: RawTable, column: str, min_rating: float | None) -> np.ndarray:
    """Whether each row's rating is high enough for a click."""
    ratings = parse_numbers(table.frame[column])
    advice = "Correct it, or pass --rating_column=none if every row is a click."
    table.reject_rows(~np.isfinite(ratings), column, f"is not a plain number. {advice}")
    if min_rating is not None:
        return ratings >= min_rating
    positive = ratings[ratings > 0]
    if positive.size and positive.min() < positive.max():
        table.notes.append(f"every {column!r} above 0 is a click; --min_rating sets a threshold")
    if (row_count := len(ratings) - len(positive)) and table.row_unit != "entry":
        table.notes.append(
            f"{row_count:,} rows are impressions because {column!r} is 0 or less; if it is a "
            f"quantity or a spend, pass --weight_column={column!r} and no --rating_column"
        )
    return ratings > 0


def read_weights(table: RawTable, column: str, event_types: np.ndarray) -> np.ndarray:
    """Each row's weight. A row that is no click may have an empty cell, which counts as 1."""
    weights = parse_numbers(table.frame[column]).copy()
    is_optional = np.isnan(weights) & (event_types != CLICK)
    is_optional[is_optional] = match_cells(table.frame[column][is_optional], r"\s*$")
    weights[is_optional] = 1
    problem = "is not a plain number. Correct it, or pass another --weight_column."
    table.reject_rows(~(weights <= np.finfo(np.float32).max), column, problem)
    return weights.astype(np.float32)


def are_negative(cells: pd.Series) -> np.ndarray:
    """Whether each of `cells` is negative, also in spreadsheet formats: `(2)`, `2-`, `-1,200`."""
    numbers = parse_numbers(cells)
    mask, is_unparsed = numbers < 0, np.isnan(numbers)
    mask[is_unparsed] = match_cells(cells[is_unparsed], "\\W*[-(\u2212\u2013]\\W*\\d|.*\\d-$")
    return mask


def parse_numbers(cells: pd.Series) -> np.ndarray:
    """Floats, with NaN for anything else. `4,5` is 4.5; `1,234` is ambiguous, so it is NaN."""
    if cells.dtype == "category":
        numbers = parse_numbers(pd.Series(cells.cat.categories))
        return np.append(numbers, np.nan)[cells.array.codes]
    if not pd.api.types.is_numeric_dtype(cells):
        cells = convert_to_text(cells)
        try:
            cells = cells.astype("float64[pyarrow]")
        except ValueError:
            cells = cells.str.strip().str.replace(r"^(-?\d+),(\d\d?|\d{4,})$", r"\1.\2", regex=True)
            is_number = cells.str.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
            cells = cells.where(is_number.fillna(False)).astype("float64[pyarrow]")
    return cells.to_numpy(np.float64, na_value=np.nan)
