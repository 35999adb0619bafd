"""Item-to-item scores for one query, in NumPy alone.

For one row, constructing SciPy's matrices and starting Numba take far longer than the arithmetic.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.scorers.item_to_item import ItemToGroup, ItemToItem

_PRODUCT_SCORERS = (ItemToItem, ItemToGroup)  # a subclass may score in another way
_MAX_COMPARISONS = 20_000  # of entries with columns; beyond it, summing the whole row is faster


class _MatrixEntries(NamedTuple):
    """The entries of the rows of a matrix that a history's items select."""

    positions: np.ndarray  # of each entry's row, in the history
    columns: np.ndarray
    values: np.ndarray


class SingleHistory:
    """Scores the one row of `history`. Scorers share the work that they have in common.

    The caches have the `id` of arrays as keys, and keep those arrays alive.
    """

    def __init__(self, history: Interactions) -> None:
        self._history = history
        self._weights: dict[tuple[Any, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._entries: dict[tuple[int, int], _MatrixEntries] = {}
        self._rows: dict[ItemToItem, np.ndarray] = {}

    def score_catalogue(self, scorer: ItemToItem) -> np.ndarray:
        """`scorer.score_histories` as a dense row, which the caller must not modify."""
        if scorer not in self._rows:
            self._rows[scorer] = self._compute_row(scorer)
        return self._rows[scorer]

    def score_items(self, scorer: ItemToItem, items: np.ndarray) -> np.ndarray:
        """The scores of `scorer` at `items`."""
        columns = scorer.groups[items] if isinstance(scorer, ItemToGroup) else items
        needs_row = scorer.standardized or type(scorer) not in _PRODUCT_SCORERS
        if not (needs_row or scorer in self._rows):
            entry_columns, terms = self._compute_terms(scorer)
            if len(terms) * len(columns) <= _MAX_COMPARISONS:
                sums = terms @ (entry_columns[:, None] == columns)
                return scorer.transform_sums(np.array([0, len(sums)]), columns, sums, len(sums))
        return self.score_catalogue(scorer)[columns]

    def _compute_row(self, scorer: ItemToItem) -> np.ndarray:
        if type(scorer) not in _PRODUCT_SCORERS:
            return scorer.score_histories(self._history).toarray()[0]
        count = self._history.n_items if scorer.matrix is None else scorer.matrix.shape[1]
        entry_columns, terms = self._compute_terms(scorer)
        row, is_reached = np.zeros(count, np.float32), np.zeros(count, bool)
        np.add.at(row, entry_columns, terms)
        is_reached[entry_columns] = True
        columns = is_reached.nonzero()[0]
        row_starts = np.array([0, len(columns)])
        row[columns] = scorer.transform_sums(row_starts, columns, row[columns], count)
        return row

    def _compute_terms(self, scorer: ItemToItem) -> tuple[np.ndarray, np.ndarray]:
        """The column and the value of each term of the product of the history and the matrix."""
        if (weighting_key := scorer.weighting_key) not in self._weights:
            self._weights[weighting_key] = scorer.weigh_single_history(self._history)
        items, weights = self._weights[weighting_key]
        if scorer.matrix is None:
            return items, weights
        if (key := (id(scorer.matrix), id(items))) not in self._entries:
            self._entries[key] = _select_entries(scorer.matrix, items)
        positions, columns, values = self._entries[key]
        return columns, weights[positions] * values


def _select_entries(matrix: sparse.csr_array, rows: np.ndarray) -> _MatrixEntries:
    """The entries of `rows`, which may repeat."""
    ends = matrix.indptr[1:].take(rows)
    counts = ends - matrix.indptr.take(rows)
    positions = np.arange(len(rows)).repeat(counts)
    entries = (ends - counts.cumsum()).repeat(counts) + np.arange(len(positions))
    return _MatrixEntries(positions, matrix.indices[entries].astype(np.intp), matrix.data[entries])
