"""One column of an attribute table, parsed as tags, numbers or dates."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import numpy as np
from scipy import sparse

from ns4ar_tf.data.events import MIN_UNIX_TIMESTAMP
from ns4ar_tf.data.ids import normalize_id
from ns4ar_tf.data.matrices import make_binary_matrix

NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*|,[0-9]{1,2})?|\.[0-9]+)(e[-+][0-9]{1,3})?")


def split_tags(cell: str) -> list[str]:
    """The tags of `cell`: `Comedy | Drama` is comedy and drama. A plain category is one tag."""
    return [tag for part in cell.split("|") if (tag := normalize_id(part).casefold())]


def parse_tag(tag: str) -> Decimal | str:
    """The exact number that `tag` spells, or else `tag`. A code such as `007` stays text."""
    tag = unicodedata.normalize("NFKC", tag)
    return Decimal(tag.replace(",", ".")) if NUMBER.fullmatch(tag) else tag


@dataclass(frozen=True, eq=False)
class Column:
    """Each parsed form is cached, as the service filters on every request."""

    name: str
    cells: np.ndarray
    date_order: str = "auto"

    @cached_property
    def tags(self) -> list[list[str]]:
        return [split_tags(cell) for cell in self.cells]

    @cached_property
    def tag_indices(self) -> dict[Decimal | str, int]:
        """The index of each parsed tag, in the order of the tags as text."""
        values = dict.fromkeys(map(parse_tag, sorted(set().union(*self.tags))))
        return {value: index for index, value in enumerate(values)}

    @cached_property
    def tag_matrix(self) -> sparse.csr_array:
        """Rows × tags, with 1 where the row has the tag."""
        rows = np.repeat(np.arange(len(self.cells)), [len(tags) for tags in self.tags])
        indices = [self.tag_indices[parse_tag(tag)] for tags in self.tags for tag in tags]
        return make_binary_matrix(rows, np.array(indices), (len(self.cells), len(self.tag_indices)))

    def find_tag_indices(self, cells: np.ndarray) -> np.ndarray:
        """The index of the first tag of each of `cells`, or -1 if this column lacks that tag."""
        tags = (parse_tag(next(iter(split_tags(cell)), "")) for cell in cells)
        return np.array([self.tag_indices.get(tag, -1) for tag in tags], np.int32)

    @cached_property
    def numbers(self) -> np.ndarray:
        """NaN for a cell that is no number."""
        import pandas as pd

        from ns4ar_tf.data.readers.values import parse_numbers

        return parse_numbers(pd.Series(self.cells, dtype=object))

    @cached_property
    def timestamps(self) -> np.ndarray:
        """Unix seconds, with NaN for a cell that is no date."""
        import pandas as pd

        from ns4ar_tf.data.readers.times import infer_date_order, parse_timestamps

        timestamps = np.full(len(self.cells), np.nan)
        if (is_filled := self.cells != "").any():
            cells = pd.Series(self.cells[is_filled], dtype=object)
            timestamps[is_filled] = parse_timestamps(
                cells, infer_date_order([cells], self.date_order)
            )
        return np.where(
            np.isfinite(self.numbers) & (timestamps < MIN_UNIX_TIMESTAMP), np.nan, timestamps
        )

    @cached_property
    def category_codes(self) -> np.ndarray | None:
        """Each row's tag index or -1, if the column has one recurring value a row; else None."""
        matrix = self.tag_matrix
        tag_counts = np.diff(matrix.indptr)
        has_fractions = any(isinstance(v, Decimal) and v != int(v) for v in self.tag_indices)
        if (
            has_fractions
            or tag_counts.max(initial=0) > 1
            or not 2 <= matrix.shape[1] <= matrix.nnz / 2
        ):
            return None
        codes = np.full(len(self.cells), -1, np.int32)
        codes[tag_counts > 0] = matrix.indices
        return codes
