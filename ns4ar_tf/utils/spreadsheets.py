"""Escapes the CSV cells that a spreadsheet would evaluate as formulas."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

# A cell that starts with = + - or @, unless it is a plain negative number.
_FORMULA = re.compile(r"\s*(?!-[0-9]+(?:\.[0-9]+)?\Z)[-=+@]")


def escape_csv_formulas(table: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """A copy of `table` with an apostrophe before each formula, and the number of formulas."""
    formula_count = 0
    for name in table.select_dtypes(["object", "string"]):
        cells = table[name]
        formulas = [c for c in cells.unique().tolist() if isinstance(c, str) and _FORMULA.match(c)]
        if formulas:
            is_formula = cells.isin(formulas)
            table = table.assign(**{name: cells.mask(is_formula, "'" + cells[is_formula])})
            formula_count += int(is_formula.sum())
    return table, formula_count
