"""Parses and checks a table's column of user ids or item ids."""

from collections.abc import Set

import numpy as np
import pandas as pd

from ns4ar_tf.data.ids import are_integers, normalize_id
from ns4ar_tf.data.readers.raw_table import TEXT, RawTable, convert_to_text, match_cells
from ns4ar_tf.errors import InputError

PLACEHOLDER_ID = (
    r"\(?(?i:#?n/?a|nan|null|none|not.set|undefined|unknown|anonymous|guest|#div/0!)\)?$|\\N$|-1$"
)
CORRUPT_ID_PROBLEMS = {
    r"\d(?:[.,]\d+)?[eE]\+\d+$": "is an id that a spreadsheet has rounded. Export the ids as text.",
    r".*[\x00-\x08\n-\x1f]": "holds a line break or control character. Check the line's quotes.",
}
MIN_PLACEHOLDER_ROWS = 10


def normalize_id_column(table: RawTable, column: str, missing_ids: str | None = None) -> bool:
    """Converts `column` to categorical text, "" if missing. Returns whether it held integers."""
    codes, values = table.factorize(column)
    texts = convert_to_text(values)
    is_plain = values.dtype.kind in "iu" or isinstance(values.dtype, pd.StringDtype)
    slow_codes = np.flatnonzero(~(match_cells(texts, "[!-~]+$") & is_plain))
    ids = []
    for code, value in zip(slow_codes, values.array[slow_codes], strict=True):
        try:
            ids.append(normalize_id(value))
        except InputError:
            problem = "is a fraction, or too long for a float. Store ids as text or integers."
            table.reject_rows(codes == code, column, problem)
            ids.append("")  # a category that no row has
    texts.iloc[slow_codes] = ids
    texts = pd.concat([texts, pd.Series([""], dtype=TEXT)])
    missing = [normalize_id(text) for text in (missing_ids or "").split(",") if text != "none"]
    mapping, categories = pd.factorize(texts.mask(texts.isin(missing), ""))
    cells = pd.Categorical.from_codes(_map_codes(codes, mapping), categories, validate=False)
    table.frame = table.frame.assign(**{column: cells})
    return values.dtype.kind in "iu" or are_integers(values)


def encode_ids(
    table: RawTable, column: str, known_ids: Set[str] = frozenset()
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in the normalised `column`, and each row's index into them."""
    cells = table.frame[column]
    for pattern, problem in CORRUPT_ID_PROBLEMS.items():
        table.reject_rows(match_cells(cells, pattern), column, problem)
    is_used = np.zeros(len(cells.cat.categories), bool)
    is_used[cells.array.codes] = True
    ids = pd.Series(cells.cat.categories[is_used])
    # pandas writes every integer as 7.0 once their column has a missing value.
    are_floats = len(ids) and ids.iloc[0].endswith(".0") and match_cells(ids, r"\d+\.0$").all()
    if are_floats and known_ids.isdisjoint(ids):
        table.notes.append(f"every id in {column!r} ends in .0, which is left off")
        ids = ids.str.removesuffix(".0")
    return ids.to_numpy(object), _map_codes(cells.array.codes, np.cumsum(is_used) - 1)


def _map_codes(codes: np.ndarray, mapping: np.ndarray) -> np.ndarray:
    """`mapping[codes]`, without a copy if `mapping` is the identity, as it is for a clean file."""
    count = int(codes.max(initial=0)) + 1
    if codes.min(initial=0) == 0 and np.array_equal(mapping[:count], np.arange(count)):
        return codes
    return mapping.astype(np.int32)[codes]


def check_placeholder_ids(table: RawTable, column: str, known_ids: Set[str], advice: str) -> None:
    """Refuses an id such as `NA` or `0` whose row count suggests that it means "no id"."""
    cells = table.frame[column]
    are_indices = table.has_lists or table.row_unit in ("entry", "edge")
    pattern = PLACEHOLDER_ID if are_indices else rf"{PLACEHOLDER_ID}|0(\.0)?$"
    ids = pd.Series(cells.cat.categories)
    is_suspect = match_cells(ids, pattern)
    is_suspect[is_suspect] = [text.removesuffix(".0") not in known_ids for text in ids[is_suspect]]
    if not is_suspect.any():
        return
    counts = np.bincount(cells.array.codes, minlength=len(ids))
    is_zero, is_other = is_suspect & match_cells(ids, "0"), ~is_suspect & (counts > 0)
    max_count = counts[is_other].max(initial=0)
    # 0 is a plain id if ids are ranked by frequency, so that 1 comes next.
    if counts[is_zero].sum() <= max(2 * max_count, MIN_PLACEHOLDER_ROWS - 1) or (
        counts[match_cells(ids, r"1(\.0)?$")].sum() == max_count
    ):
        is_suspect &= ~is_zero
        max_count = max(max_count, counts[is_zero].sum())
    if not (count := counts[is_suspect].sum()):
        return
    suspects = ",".join(ids[is_suspect & (counts > 0)])
    is_among_numbers = count > 1 and match_cells(ids[is_other], r"\d+(?:\.0)?$").all()
    if is_among_numbers or count > max(max_count, MIN_PLACEHOLDER_ROWS - 1):
        problem = (
            f"seems to mean that {count:,} rows have no id. Drop them with "
            f"--missing_ids={suspects!r}{advice}; --missing_ids=none keeps it."
        )
        table.reject_rows(is_suspect[cells.array.codes], column, problem)
    table.notes.append(f"{suspects!r} in {column!r} is kept as an id; --missing_ids drops its rows")
