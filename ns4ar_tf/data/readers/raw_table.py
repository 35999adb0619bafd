"""Unparsed cells with their origin, from any format."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ns4ar_tf.errors import InputError

TEXT = pd.StringDtype("pyarrow")


@dataclass(eq=False)
class RawTable:
    """The cells of one file or DataFrame. Without a header, columns are named "1", "2", ..."""

    source: str
    frame: pd.DataFrame
    has_header: bool = True
    row_unit: str = "line"  # what error messages call a row
    get_row_number: Callable[[int], int] = int  # maps the frame's index to that unit
    has_lists: bool = False
    path: Path | None = None
    dropped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_frame(cls, source: str, frame: pd.DataFrame, row_unit: str = "row") -> RawTable:
        if levels := [name for name in frame.index.names if name and name not in frame.columns]:
            frame = frame.reset_index(levels)
        has_header = list(frame.columns) != list(range(frame.shape[1]))
        names = make_column_names([str(name) if has_header else "" for name in frame.columns])
        frame = frame.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
        return cls(source, frame, has_header, row_unit)

    def factorize(self, column: str) -> tuple[np.ndarray, pd.Series]:
        """Each row's index into the distinct values of `column` (-1 if missing), and the values."""
        cells = self.frame[column]
        try:
            encoded = (cells.array.codes, cells.cat.categories) if cells.dtype == "category" else ()
            codes, values = encoded or pd.factorize(cells)
        except TypeError, NotImplementedError:
            raise InputError(
                f"{self.source} has lists or records in column {column!r}. Name a field by its "
                f"path, such as {column}.id, or give each event a row of its own."
            ) from None
        return codes.astype(np.int32) if codes.itemsize > 4 else codes, pd.Series(values)

    def drop_rows(self, mask: np.ndarray, reason: str | None) -> None:
        """Counts the rows under `reason`, which is None only for rows that hold no data."""
        if mask.any():
            self.frame = self.frame[~mask]
            self.dropped.update({reason: int(mask.sum())} if reason else {})

    def reject_rows(self, mask: np.ndarray, column: str, problem: str) -> None:
        """Raises `InputError` for the first row in `mask`, if there is one."""
        if mask.any():
            cell = self.frame[column].iloc[[mask.argmax()]]
            text = convert_to_text(cell).iloc[0][:60]
            raise InputError(
                f"{self.source}, {self.row_unit} {self.get_row_number(cell.index[0])}, "
                f"column {column!r}: {repr(text) if text else 'an empty cell'} {problem}"
            )

    def expand_path(self, path: str) -> None:
        """Expands the nested columns along `path`: records into columns, and lists into rows."""
        while path not in self.frame and (
            parents := [name for name in self.frame if path.startswith(f"{name}.")]
        ):
            frame = self.frame.astype({parents[0]: object})
            if not any(isinstance(cell, dict) for cell in frame[parents[0]]):
                frame = frame.explode(parents[0])
            records = [cell if isinstance(cell, dict) else {} for cell in frame.pop(parents[0])]
            fields = pd.DataFrame(records, frame.index, dtype=object).add_prefix(f"{parents[0]}.")
            self.frame = pd.concat([frame, fields], axis=1)


def list_paths(name: str, cell: object) -> list[str]:
    """The paths of the scalar fields in `cell`, a value of the column `name`."""
    if isinstance(cell, list | np.ndarray) and len(cell):
        return list_paths(name, cell[0])
    if isinstance(cell, dict):
        return [path for key in cell for path in list_paths(f"{name}.{key}", cell[key])]
    return [name]


def convert_to_text(cells: pd.Series) -> pd.Series:
    """`cells` of any type as text, with "" for a missing cell."""
    if cells.dtype == object:
        cells = cells.map(str, na_action="ignore")
    return cells.astype(TEXT).fillna("")


def match_cells(cells: pd.Series, pattern: str) -> np.ndarray:
    """Whether each of `cells` starts with `pattern`. Categories are tested once each."""
    if cells.dtype != "category":
        texts = pa.array(convert_to_text(cells))
        return np.array(pc.match_substring_regex(texts, f"^(?:{pattern})"), bool)
    mask = match_cells(pd.Series(cells.cat.categories), pattern)
    return np.append(mask, False)[cells.array.codes] if mask.any() else np.zeros(len(cells), bool)


def make_column_names(header: list[str]) -> list[str]:
    """Unique names for `header`: a blank one becomes its position, and a repeat gets a `'`."""
    names: list[str] = []
    for position, cell in enumerate(header, 1):
        name = cell.strip() or str(position)
        while name in names:
            name += "'"
        names.append(name)
    return names
