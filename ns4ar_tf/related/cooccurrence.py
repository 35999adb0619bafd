"""Scores pairs of items by the users or baskets that contain both."""

import numpy as np
from scipy import sparse

from ns4ar_tf.data.matrices import get_row_indices
from ns4ar_tf.scorers.base import EPSILON

SHRINKAGE = 30


class Cooccurrence:
    """The cosine of two items' groups, less its expected value and shrunk for rare items.

    The score is max(0, shared - expected) / √((count + SHRINKAGE) × (other count + SHRINKAGE)).
    `expected` is the number of groups that two independent items would share, which keeps
    best-sellers out. In every count a group weighs in proportion to 1 / √(its size).
    Rows are computed on demand, so the memory is linear in the size of `groups`.

    Args:
        groups: [groups, items], binary. A group is a user or a basket.
    """

    def __init__(self, groups: sparse.csr_array) -> None:
        sizes = np.diff(groups.indptr).astype(np.float32)
        weights = np.maximum(sizes, 1) ** -0.5
        weights *= groups.nnz / np.maximum(weights @ sizes, 1)  # the mean over entries is 1
        self._groups, self._groups_by_item = groups, groups.T.tocsr()
        self._groups_by_item.data = weights[self._groups_by_item.indices]
        self._counts = self._groups_by_item @ np.ones_like(sizes)
        self._shares = self._counts / (weights[sizes > 0].sum() + EPSILON)
        self._pair_counts = self._groups_by_item @ (sizes - 1)
        self._pair_shares = self._pair_counts / (self._pair_counts.sum() + EPSILON)
        self._inverse_norms = (self._counts + SHRINKAGE) ** -0.5

    def score_items(self, queries: sparse.csr_array) -> sparse.csr_array:
        """[B, items]: the sums of the scores for the weighted items of `queries` [B, items]."""
        items = np.unique(queries.indices)
        return queries[:, items] @ self._compute_rows(items)

    def _compute_rows(self, items: np.ndarray) -> sparse.csr_array:
        """[len(items), items]. An item scores 0 with itself."""
        scores = self._groups_by_item[items] @ self._groups
        rows, columns = items[get_row_indices(scores)], scores.indices
        expected = np.maximum(
            self._pair_counts[rows] * self._pair_shares[columns],  # allows for the groups' sizes
            self._counts[rows] * self._shares[columns],  # higher for an item in most groups
        )
        scores.data = np.maximum(scores.data - expected, 0) * (rows != columns)
        scores.data *= self._inverse_norms[rows] * self._inverse_norms[columns]
        return scores
