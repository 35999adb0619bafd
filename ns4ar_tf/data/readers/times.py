"""Parses dates and epoch numbers to Unix seconds, and any other number as an ordinal."""

import warnings

import numpy as np
import pandas as pd

from ns4ar_tf.data.readers.raw_table import TEXT, RawTable, convert_to_text, match_cells
from ns4ar_tf.data.readers.values import parse_numbers
from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.parallel import split_into_slices

YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"
ABOVE_12 = r"(?:1[3-9]|[2-9]\d)"
ISO_DATE = r"(?:19|20)\d\d-(?:0\d|1[0-2])-\d\d(?:[ T][\d:.]+(?:Z|[+-][\d:]+)?)?$"
DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d)"
    r"(?:$|[ T,])|(?:\w+,? |\d\d?-)?(?:\d\d? )?(?i:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)"
    r"[a-z]{0,6}[ -].*\d{4}"
)
MAX_EPOCH_SECONDS = 1e11  # the year 5138: anything larger counts smaller units
RECENT_EPOCH_RANGE = 7e8, 2.2e9  # 1992 to 2039
SPREADSHEET_DAY_RANGE = 33_000, 51_000  # 1990 to 2039
_BATCH_ROWS = 1 << 22
EXPECTED_FORMAT = "a number that rises with time, or a date such as 2024-01-31 14:05"
AMBIGUOUS_DATE = "can be read in more than one order. Pass --date_order=day_first or month_first."


def parse_time(text: str) -> float:
    """One date or number that a time column could hold, as a timestamp."""
    cells = pd.Series([str(text).strip()], dtype=TEXT)
    if not np.isfinite(time := parse_timestamps(cells, infer_date_order([cells], "auto"))[0]):
        raise InputError(f"{text!r} is not a time, or is ambiguous. Write {EXPECTED_FORMAT}.")
    return float(time)


def read_times(table: RawTable, column: str, date_order: str) -> np.ndarray:
    """The timestamps in `column`. An invalid one is an error."""
    cells = table.frame[column]
    times = parse_timestamps(cells, date_order)
    if (is_invalid := ~np.isfinite(times)).any():
        table.reject_rows(
            is_invalid & _has_year_last(cells) & (date_order == "auto"), column, AMBIGUOUS_DATE
        )
        advice = "Correct it, or pass another --time_column, or --time_column=none."
        table.reject_rows(
            is_invalid, column, f"is not a time of the column's kind: {EXPECTED_FORMAT}. {advice}"
        )
    if SPREADSHEET_DAY_RANGE[0] < times[0] < SPREADSHEET_DAY_RANGE[1] and times.min() > 1e4:
        table.notes.append(f"{column!r} seems to hold day numbers, which give an order but no date")
    return times


def are_dates(cells: pd.Series) -> bool:
    return 2 * match_cells(cells, DATE).sum() > (cells != "").sum()


def are_epochs(cells: pd.Series) -> bool:
    """Whether all the filled cells are numbers that stand for recent dates."""
    numbers = parse_numbers(cells[cells != ""])
    return bool(
        len(numbers) and np.isfinite(numbers).all() and _are_recent(_convert_numbers(numbers))
    )


def infer_date_order(columns: list[pd.Series], date_order: str) -> str:
    """`date_order`, or if it is "auto", the order that a number above 12 in `columns` shows."""
    if date_order != "auto" or not any(
        _has_year_last(_sample_cells(cells)).any() for cells in columns
    ):
        return date_order
    dates = pd.concat([convert_to_text(cells.drop_duplicates()) for cells in columns])
    day_first = match_cells(dates, rf"\s*{ABOVE_12}[-/.]\d\d?[-/.]\d{{4}}").any()  # not 24/01/31
    month_first = match_cells(dates, rf"\s*\d\d?[-/.]{ABOVE_12}[-/.]").any()
    return "auto" if day_first == month_first else "day_first" if day_first else "month_first"


def _sample_cells(cells: pd.Series) -> pd.Series:
    return cells.iloc[:: len(cells) // 1000 + 1]


def _has_year_last(cells: pd.Series) -> np.ndarray:
    return match_cells(cells, r"\s*" + YEAR_LAST[1:])


def _are_recent(seconds: np.ndarray, where: np.ndarray | bool = True) -> bool:
    start, end = RECENT_EPOCH_RANGE
    return bool(np.all((seconds >= start) & (seconds <= end), where=where))


def parse_timestamps(cells: pd.Series, date_order: str) -> np.ndarray:
    """The timestamp of each of `cells`, or NaN."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return _parse_dates(cells)
    if np.isfinite(parse_numbers(_sample_cells(cells))).mean() > 0.5:
        return _convert_numbers(parse_numbers(cells))
    timestamps = np.empty(len(cells))
    for rows in split_into_slices(len(cells), _BATCH_ROWS):
        timestamps[rows] = _parse_texts(cells.iloc[rows], date_order)
    return timestamps


def _parse_texts(cells: pd.Series, date_order: str) -> np.ndarray:
    codes, distinct = pd.factorize(convert_to_text(cells))
    texts = pd.Series(distinct).str.strip()
    if (is_non_iso := ~match_cells(texts, ISO_DATE)).any():
        texts[is_non_iso] = _normalize_dates(texts[is_non_iso], date_order)
    return _parse_dates(texts)[codes]


def _parse_dates(cells: pd.Series, date_format: str = "mixed") -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of cells that are then refused
        dates = pd.to_datetime(cells, format=date_format, utc=True, errors="coerce")
    seconds = (dates - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(seconds=1)
    return seconds.to_numpy(np.float64, na_value=np.nan)


def _convert_numbers(numbers: np.ndarray) -> np.ndarray:
    low, high = numbers.min(), numbers.max()
    for digits in (8, 10, 12, 14):  # 20240131, alone or with its hour, minute and second
        if 1970 <= low / 10 ** (digits - 4) <= high / 10 ** (digits - 4) < 2100:
            codes, distinct = pd.factorize(numbers.astype(np.int64))
            dates = _parse_dates(pd.Series(distinct.astype(str)), "%Y%m%d%H%M%S"[: digits - 2])
            if np.isfinite(dates).all():
                return dates[codes]
    if 1e6 < low <= high < 3.2e7 and np.all(abs(numbers % 10_000 - 2020) < 30):
        return numbers * np.nan  # 31012024 does not rise with time
    if not MAX_EPOCH_SECONDS < high < np.inf:
        return numbers
    seconds = numbers.copy()
    while (is_subsecond := seconds > MAX_EPOCH_SECONDS).any():
        np.divide(seconds, 1000, out=seconds, where=is_subsecond)
    # Epoch times may differ in unit. Other numbers share one, or they would lose their order.
    if _are_recent(seconds, where=seconds > 1e8):
        return seconds
    while np.median(numbers) > MAX_EPOCH_SECONDS:
        numbers = numbers / 1000
    return numbers


def _normalize_dates(texts: pd.Series, date_order: str) -> pd.Series:
    """Rewrites what pandas would misread, and masks what it would guess."""
    if date_order != "auto":
        reordered = r"\3-\2-\1" if date_order == "day_first" else r"\3-\1-\2"
        dates = texts.str.replace(YEAR_LAST, reordered, regex=True)
        dates = dates.str.replace(r"^([7-9]\d-)", r"19\1", regex=True)
        texts = texts.where(
            ~_has_year_last(texts), dates.str.replace(r"^(\d\d-)", r"20\1", regex=True)
        )
    # pandas reverses the sign in GMT+0900, and fails on a zone's name after the offset.
    texts = texts.str.replace(r"(?i:GMT|UTC) ?([+-]\d)", r"\1", regex=True)
    texts = texts.str.replace(r"(:\d\d.*?[+-]\d\d:?\d\d) [A-Z(+-].*", r"\1", regex=True)
    # pandas completes a bare clock time with today's date, and swaps the day and month if need be.
    has_date = texts.str.contains(r"(?:^|\D)(?:19|20)\d\d(?:\D|\d{4}T)|\D(?:19|20)\d\d$")
    has_date &= ~texts.str.match(rf"\d{{4}}[-/.]{ABOVE_12}") & ~_has_year_last(texts)
    return texts.where(has_date)
