"""One-hot encodes an attribute table, with categories and bins that also apply to new rows."""

from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.data.attributes.column import Column, parse_tag
from ns4ar_tf.data.attributes.conditions import ISO_DATE
from ns4ar_tf.data.attributes.features import BIN_COUNT, is_continuous
from ns4ar_tf.data.attributes.table import AttributeTable
from ns4ar_tf.data.matrices import make_binary_matrix, select_matrix_rows
from ns4ar_tf.data.vocabulary import Vocabulary
from ns4ar_tf.errors import InputError

MAX_TAGS_PER_COLUMN = 200  # the most frequent are kept


@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    """Gives a column one feature for each of `tags`, or else for each bin.

    Args:
        tags: The categories or tags that at least two rows had.
        bin_edges: The inner edges of the bins of a column of numbers or dates.
        has_dates: Whether `bin_edges` are Unix timestamps.
    """

    tags: list[str] = field(default_factory=list)
    bin_edges: np.ndarray | None = None
    has_dates: bool = False

    @classmethod
    def from_column(cls, column: Column) -> ColumnEncoder:
        """The encoder with the quantiles or the frequent tags of `column`."""
        cells = column.cells[column.cells != ""]
        has_dates = len(cells) > 0 and all(map(ISO_DATE.fullmatch, cells))
        if has_dates or is_continuous(column, len(cells)):
            values = column.timestamps if has_dates else column.numbers
            if len(values := values[np.isfinite(values)]):
                edges = np.quantile(values, np.arange(1, BIN_COUNT) / BIN_COUNT)
                return cls(bin_edges=np.unique(edges), has_dates=has_dates)
        row_counts = np.bincount(column.tag_matrix.indices, minlength=len(column.tag_indices))
        tags = [f"{tag:f}" if isinstance(tag, Decimal) else tag for tag in column.tag_indices]
        frequent = np.argsort(-row_counts, kind="stable")[:MAX_TAGS_PER_COLUMN]
        return cls([tags[index] for index in frequent if row_counts[index] > 1])

    def encode_column(self, column: Column) -> sparse.csr_array:
        """The rows of `column` × features. An empty cell or an unknown tag sets none."""
        if self.bin_edges is not None:
            values = column.timestamps if self.has_dates else column.numbers
            rows = np.flatnonzero(np.isfinite(values))
            bins = np.searchsorted(self.bin_edges, values[rows])
            return make_binary_matrix(rows, bins, (len(values), len(self.bin_edges) + 1))
        indices = np.array([self._index_by_tag.get(tag, -1) for tag in column.tag_indices], int)
        identity = sparse.eye_array(len(self.tags), dtype=np.float32, format="csr")
        return column.tag_matrix @ select_matrix_rows(identity, indices)

    def erase_absent_tags(self, column: Column) -> ColumnEncoder:
        """This encoder, with an empty text for each tag that no row of `column` has."""
        tags = [tag if parse_tag(tag) in column.tag_indices else "" for tag in self.tags]
        return replace(self, tags=tags)

    @cached_property
    def _index_by_tag(self) -> dict[Decimal | str, int]:
        return {parse_tag(tag): index for index, tag in enumerate(self.tags)}


@dataclass(frozen=True, eq=False)
class EncodedTable:
    """An attribute table with its features.

    Args:
        table: The cells.
        encoders: One for each column of `table`, in order.
        features: The rows of `table` × features, with 1 for each category, tag or bin.
    """

    table: AttributeTable
    encoders: list[ColumnEncoder]
    features: sparse.csr_array

    @classmethod
    def from_table(cls, table: AttributeTable) -> EncodedTable:
        """Fits the encoders on `table`. Raises `InputError` if it gives no feature."""
        encoders = [ColumnEncoder.from_column(table.get_column(name)) for name in table.columns]
        features = _encode_table(table, encoders)
        if not features.nnz:
            raise InputError(
                f"No two rows of the {table.entity} table share a value, so it has no features. "
                "It needs a column of categories, tags, numbers or dates."
            )
        return cls(table, encoders, features)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The ids of `table`."""
        return Vocabulary(self.table.entity, self.table.ids)

    def merge_rows(self, rows: AttributeTable) -> EncodedTable:
        """With new or changed `rows`, and the same features. A new column sets none."""
        table = self.table.merge(rows)
        encoders = self.encoders + [ColumnEncoder()] * (len(table.columns) - len(self.encoders))
        return EncodedTable(table, encoders, _encode_table(table, encoders))

    def get_features(self, ids: Any) -> sparse.csr_array:
        """The row of `features` for each of `ids`, and an empty one for an id that has none."""
        return select_matrix_rows(self.features, self.vocabulary.find_indices(ids))

    def encode_rows(self, rows: AttributeTable) -> tuple[sparse.csr_array, list[str]]:
        """The features of new `rows`, and "column=cell" for each cell that sets none.

        Raises `InputError` if `rows` has a column that `table` lacks. It may omit columns.
        """
        given = {self.table.get_column(name).name: cells for name, cells in rows.columns.items()}
        matrices, unmatched = [], []
        for name, encoder in zip(self.table.columns, self.encoders, strict=True):
            cells = given.get(name, np.full(len(rows.ids), "", object))
            matrices.append(matrix := encoder.encode_column(Column(name, cells)))
            if matrix.shape[1]:  # a column such as names has no features
                is_unmatched = (cells != "") & (np.diff(matrix.indptr) == 0)
                unmatched += [f"{name}={cell}" for cell in cells[is_unmatched]]
        return sparse.hstack(matrices, format="csr", dtype=np.float32), unmatched


def _encode_table(table: AttributeTable, encoders: list[ColumnEncoder]) -> sparse.csr_array:
    columns = map(table.get_column, table.columns)
    matrices = list(map(ColumnEncoder.encode_column, encoders, columns, strict=True))
    return sparse.hstack(matrices, format="csr", dtype=np.float32)
