"""Drops and counts the rows that hold no record: totals, comments and repeated headers."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from ns4ar_tf.data.readers.raw_table import RawTable, convert_to_text, match_cells

NON_DATA_REASON = "a title, comment or total"
COMMENT_LINE = re.compile(r"\s*(?:#(?:\s|#|$)|```)")
HORIZONTAL_RULE = r"[-=+:]{2,}$"
TOTAL_LABEL = re.compile(r"(grand |sub)?(totals?|sum):?$", re.IGNORECASE)


def get_id_pattern(text: str) -> str:
    """`text` with each number replaced by 0, so that `u17` and `u5` have one pattern."""
    return re.sub("[0-9]+", "0", text)


def find_majority_pattern(ids: list[str]) -> str | None:
    """The pattern of most `ids`, if they are numbered."""
    pattern, count = Counter(map(get_id_pattern, ids)).most_common(1)[0]
    return pattern if "0" in pattern and 2 * count > len(ids) else None


def drop_invalid_rows(table: RawTable, id_columns: dict[str, str]) -> None:
    """`id_columns` names the normalised id column for each role. Blank rows are not counted."""
    columns = list(id_columns.values())
    is_blank = (table.frame[columns[0]] == "").to_numpy(bool, copy=True)
    for name in table.frame if is_blank.any() else ():
        is_blank[is_blank] = match_cells(table.frame[name][is_blank], r"\s*$")
    table.drop_rows(is_blank, None)
    if table.has_header:
        is_header = np.all([table.frame[name] == name for name in columns], axis=0)
        table.drop_rows(is_header, "a repeated header")
    if table.row_unit == "line" and len(table.frame):
        table.drop_rows(_find_non_data_rows(table, columns), NON_DATA_REASON)
    for role, name in id_columns.items():
        reason = "a row without a user" if role == "user" else "a row without an item"
        table.drop_rows((table.frame[name] == "").to_numpy(bool), reason)


def _find_non_data_rows(table: RawTable, id_columns: list[str]) -> np.ndarray:
    first_cells, lines = table.frame.iloc[:, 0], table.frame.index
    ids = [table.frame[name] for name in id_columns]
    mask = np.all([match_cells(cells, HORIZONTAL_RULE) for cells in ids], axis=0)
    mask |= match_cells(first_cells, COMMENT_LINE.pattern)
    # "Total" is an ordinary id unless it starts the last line and no other.
    if TOTAL_LABEL.match(str(first_cells.iloc[-1]).strip()):
        is_total = (convert_to_text(first_cells) == first_cells.iloc[-1]).to_numpy(bool)
        mask |= is_total & (lines[is_total] == lines[-1]).all()
    # Without a header, any sentence splits into a user and an item.
    if (
        not table.has_header
        and len(ids) > 1
        and (is_irregular := _find_irregular_ids(ids[0])).any()
    ):
        is_irregular = lines.isin(lines[is_irregular & _find_irregular_ids(ids[1])])
        mask |= is_irregular & ~ids[0].isin(ids[0][~is_irregular].unique()).to_numpy()
    return mask


def _find_irregular_ids(ids: pd.Series) -> np.ndarray:
    """Rows with an id such as `Exported` where the others are numbered."""
    pattern = find_majority_pattern(ids.iloc[:: len(ids) // 1000 + 1].tolist())
    mask = ~match_cells(ids, re.escape(pattern).replace("0", r"\d+") + "$|$" if pattern else "")
    return mask & (ids[mask].nunique() <= 10)  # more are a second id format
