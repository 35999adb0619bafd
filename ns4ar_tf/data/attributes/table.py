"""A table with one row for each item, or for each user."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ns4ar_tf.data.attributes.column import Column
from ns4ar_tf.data.attributes.conditions import parse_condition
from ns4ar_tf.data.attributes.features import compute_tfidf_features
from ns4ar_tf.data.attributes.schema import AttributeSchema
from ns4ar_tf.data.ids import normalize_ids, resolve_ids
from ns4ar_tf.data.matrices import select_matrix_rows
from ns4ar_tf.data.readers.names import normalize_name
from ns4ar_tf.data.schema import get_padded_width
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.data.validation import check_leading_zeros
from ns4ar_tf.errors import InputError, make_unknown_name_error
from ns4ar_tf.utils.progress import logger

MIN_MATCHED_SHARE = 0.5  # of a log's ids; a join below it is warned of
TITLE_NAMES = [
    prefix + word
    for word in ("title", "name", "headline", "description")
    for prefix in ("", "item", "product", "movie", "book", "track", "article")
]


class ConditionMatch(NamedTuple):
    """The result of `AttributeTable.match_conditions`."""

    mask: np.ndarray  # whether each row meets all the conditions
    unmatched: list[str]  # such as "genres=Comdy", for each value or bound that no row has


@dataclass(frozen=True, eq=False, repr=False)
class AttributeTable:
    """Each column is an object array of text in the order of `ids`, with "" for an empty cell."""

    ids: np.ndarray
    columns: dict[str, np.ndarray]
    files: tuple[Path, ...] = ()  # those that were read, resolved
    entity: str = "item"  # or "user"
    schema: AttributeSchema = field(default_factory=AttributeSchema)

    @classmethod
    def read(
        cls,
        source: Any,
        settings: ReadSettings | None = None,
        entity: str = "item",
        schema: AttributeSchema | None = None,
    ) -> AttributeTable:
        """Reads a table whose id column is named as in a log, or `id`, or else comes first.

        Args:
            source: A file in any format that a log may have, a DataFrame, or an `AttributeTable`.
            settings: The log's. Its `encoding`, `date_order`, `title_column`, and the flags that
                name the id column apply.
            entity: "item" or "user".
            schema: For a later table, the `schema` of the run's own. Follow with `check_join`.
        """
        if isinstance(source, cls):
            return source
        from ns4ar_tf.data.attributes.reading import read_attribute_table  # imports pandas

        settings, schema = settings or ReadSettings(), schema or AttributeSchema()
        return read_attribute_table(source, settings, entity, schema)

    def check_join(self, known_ids: Iterable[str], is_update: bool = False) -> str:
        """Checks the table's ids against `known_ids`, and returns a line with the match count.

        Raises `InputError` if ids differ by leading zeros or none matches, and warns if few do.

        Args:
            known_ids: The item ids or user ids of the log or run.
            is_update: Whether the table holds only new or changed rows, so that none need match.
        """
        known = set(known_ids)
        ids = set(resolve_ids(self.ids, known))
        name, reference = f"{self.entity} table", "the run" if is_update else "the log"
        width = get_padded_width(known) if is_update else None
        check_leading_zeros(f"The {name}", ids - known, reference, known - ids, width)
        match_count = len(ids & known)
        summary = (
            f"{name}: {len(ids):,} {self.entity}s with {', '.join(self.columns)}; "
            f"it has {match_count:,} of {reference}'s {len(known):,} {self.entity}s"
        )
        if not is_update and match_count < MIN_MATCHED_SHARE * len(known):
            message = (
                f"The {name} has {f'only {match_count:,}' if match_count else 'none'} of the log's "
                f"{len(known):,} {self.entity}s: its ids look like {min(ids - known or ids)!r}, "
                f"and the log's like {min(known - ids)!r}. If {self.schema.id_column!r} is not its "
                f"id column, pass --{self.entity}_table_id_column."
            )
            if not match_count:
                raise InputError(message)
            logger.warning("%s", message)
        return summary

    @property
    def titles(self) -> np.ndarray | None:
        """The cells of `--title_column`, or else of a column with a standard name for titles."""
        keys = [normalize_name(self.schema.title_column or ""), *TITLE_NAMES]
        names = (self._names_by_key[key] for key in keys if key and key in self._names_by_key)
        return self.columns.get(next(names, ""))

    def reindex(self, ids: Any) -> AttributeTable:
        """The table with a row for each of `ids`, in order. An id that it lacks has empty cells."""
        ids = normalize_ids(ids)
        row_by_id = {text: row for row, text in enumerate(self.ids)}
        rows = np.array([row_by_id.get(text, -1) for text in resolve_ids(ids, row_by_id)], int)
        columns = {name: np.append(cells, "")[rows] for name, cells in self.columns.items()}
        return replace(self, ids=ids, columns=columns)

    def merge(self, newer: AttributeTable) -> AttributeTable:
        """The rows and columns of both tables, with new ones last.

        Args:
            newer: Its cells win wherever it has both the id and the column, even if empty.
        """
        merged = self.reindex(list(dict.fromkeys([*self.ids, *newer.ids])))
        row_by_id = {text: row for row, text in enumerate(merged.ids)}
        rows = np.array([row_by_id[text] for text in newer.ids], int)
        for name, cells in newer.columns.items():
            empty_cells = np.full(len(merged.ids), "", object)
            merged.columns.setdefault(self._find_column(name) or name, empty_cells)[rows] = cells
        schema = self.schema if self.schema.id_column else newer.schema
        schema = replace(schema, title_column=newer.schema.title_column or schema.title_column)
        return replace(merged, files=self.files + newer.files, schema=schema)

    def compute_features(self, extended: AttributeTable | None = None) -> sparse.csr_array:
        """Rows × features, as float32 TF-IDF. A row has length 1, or is empty.

        Args:
            extended: A later state of this table. The rows that it has added are encoded too, with
                this table's terms and weights.
        """
        # A row without cells must not count in the IDF: its id may be from the held-out period.
        has_cells = np.any(
            [np.zeros(len(self.ids), bool), *(c != "" for c in self.columns.values())], axis=0
        )
        columns = [Column(name, cells[has_cells]) for name, cells in self.columns.items()]
        extended, row_count = extended or self, len(self.ids)
        new_columns = [Column(name, extended.columns[name][row_count:]) for name in self.columns]
        features = compute_tfidf_features(columns, int(has_cells.sum()), new_columns)
        has_cells = np.pad(has_cells, (0, len(extended.ids) - row_count), constant_values=True)
        return select_matrix_rows(features, np.where(has_cells, np.cumsum(has_cells) - 1, -1))

    def get_column(self, name: str) -> Column:
        """The column `name`, whatever its case, spaces and underscores. Raises if there is none."""
        if (column := self._find_column(name)) is None:
            raise make_unknown_name_error(f"column of the {self.entity} table", name, self.columns)
        return self._parsed_columns[column]

    def get_tag_matrix(self, column: str) -> sparse.csr_array:
        """Rows × values: 1 for a row's category, or for each of its tags.

        Args:
            column: Its name. Case, spaces and underscores do not matter.
        """
        return self.get_column(column).tag_matrix

    def get_category_codes(self) -> dict[str, np.ndarray]:
        """An int32 code for each row, -1 if empty, by the name of each categorical column.

        A column is categorical if it has one value a row, at least two distinct values, at least
        two rows a value on average, and no fractions. The titles are not.
        """
        columns = [c for c in self._parsed_columns.values() if c.cells is not self.titles]
        return {c.name: c.category_codes for c in columns if c.category_codes is not None}

    def match_conditions(self, conditions: str | Iterable[str]) -> ConditionMatch:
        """Which rows meet all of `conditions`, and which of those matched no row.

        Args:
            conditions: Such as "genres=Comedy|Drama" (either), "genres!=Horror" (not that),
                "price<5" and "added>=2024-02-01". Case does not matter. An empty cell meets only
                `!=`.
        """
        mask, unmatched = np.ones(len(self.ids), bool), []
        for text in [conditions] if isinstance(conditions, str) else conditions:
            condition = parse_condition(text)
            condition_mask, unmatched_values = condition.evaluate(self.get_column(condition.column))
            mask &= condition_mask
            unmatched += unmatched_values
        return ConditionMatch(mask, unmatched)

    def __repr__(self) -> str:
        return f"<AttributeTable: {len(self.ids):,} {self.entity}s with {', '.join(self.columns)}>"

    @cached_property
    def _names_by_key(self) -> dict[str, str]:
        return {normalize_name(name): name for name in reversed(self.columns)}

    @cached_property
    def _parsed_columns(self) -> dict[str, Column]:
        return {n: Column(n, cells, self.schema.date_order) for n, cells in self.columns.items()}

    def _find_column(self, name: str) -> str | None:
        return name if name in self.columns else self._names_by_key.get(normalize_name(name))
