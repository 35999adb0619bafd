"""Finds the columns of a log that no role can take, so that their cells need not be kept."""

import numpy as np
import pandas as pd

from ns4ar_tf.data.labels import UNDO_EVENT_PATTERN
from ns4ar_tf.data.readers import columns
from ns4ar_tf.data.readers.context import ReadContext
from ns4ar_tf.data.readers.names import QUANTITY_NAME, STANDARD_NAMES, normalize_name
from ns4ar_tf.data.readers.raw_table import TEXT
from ns4ar_tf.data.readers.text_format import names_id_column
from ns4ar_tf.data.schema import ID_ROLES, ROLES, get_column_flag

PLACEHOLDERS = ["", "…"]  # stand for an empty cell of such a column, and for any other
_STANDARD_NAMES = {name for tiers in STANDARD_NAMES.values() for tier in tiers for name in tier}
_ROLE_PATTERNS = (QUANTITY_NAME, UNDO_EVENT_PATTERN, columns.EVENT_TYPE_NAME)


def find_unused_columns(head: pd.DataFrame, context: ReadContext) -> list[str]:
    """The columns that `ColumnRoles` would ignore, whatever the rows after `head` hold.

    Nothing names them, they have too many values to be labels, and they cannot be the time.

    Args:
        head: The first rows of a file with a header.
        context: Its flags and its schema name columns.
    """
    names = list(head.columns)
    flags = {role: flag for role in ROLES if (flag := get_column_flag(context.settings, role))}
    references = [*flags.values(), *(context.schema.roles.values() if context.schema else ())]
    has_ids = all(names_id_column(names, role, context) for role in ID_ROLES)
    if context.entity or not has_ids or any(map(str.isdigit, references)):
        return []
    referenced = {normalize_name(reference) for reference in references}
    is_time_named = "time" in flags or columns.CERTAIN_TIME_NAMES & set(map(normalize_name, names))

    def is_unused(name: str) -> bool:
        key = normalize_name(name)
        if key in _STANDARD_NAMES | referenced or "click" in key:
            return False
        if any(pattern.fullmatch(key) for pattern in _ROLE_PATTERNS):
            return False
        if any(reference.startswith(f"{name}.") for reference in references):
            return False
        sample = head[name].iloc[:: len(head) // columns.SAMPLE_ROWS + 1]
        values = pd.Series(sorted(columns.collect_texts(sample)), dtype=TEXT)
        may_be_time = not is_time_named and columns.has_dates(name, values)
        return len(values) > columns.MAX_LABELS and not may_be_time

    return list(filter(is_unused, names[1:]))  # the first column marks comments and totals


def make_placeholder_cells(row_count: int) -> pd.Categorical:
    """The cells of an unused column of `row_count` rows that was not read."""
    return pd.Categorical.from_codes(np.ones(row_count, np.int8), PLACEHOLDERS)
