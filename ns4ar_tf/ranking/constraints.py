"""Which items each query may be given, and which are boosted."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse


class Cap(NamedTuple):
    """A list holds at most `max_count` items of a group. An item may be in several, or in none."""

    groups: sparse.csr_array  # [items, groups]
    max_count: int


@dataclass(frozen=True, eq=False)
class CandidateConstraints:
    """Retrieval applies these, so they never shorten a list needlessly.

    Args:
        excluded_items: [B, items], what each query may not get.
        excluded_item_mask: [items], what no query may get.
        is_restricted: [B], whether each query may get only its row of `allowed_items`.
        caps: Going down the ranking, an item is skipped if it would exceed one of these.
        allowed_items: [B, items].
        shared_candidates: [1, items], the few items outside `excluded_item_mask`, to be scored
            without a pass over the catalogue.
        boosts: [items], added to every query's scores after the reranker and before the caps.
    """

    excluded_items: sparse.csr_array
    excluded_item_mask: np.ndarray
    is_restricted: np.ndarray
    caps: tuple[Cap, ...] = ()
    allowed_items: sparse.csr_array | None = None
    shared_candidates: sparse.csr_array | None = None
    boosts: np.ndarray | None = None

    @classmethod
    def from_excluded_items(cls, excluded_items: sparse.csr_array) -> CandidateConstraints:
        """Each query may get any item outside its row of `excluded_items`."""
        query_count, item_count = excluded_items.shape
        return cls(excluded_items, np.zeros(item_count, bool), np.zeros(query_count, bool))

    def __getitem__(self, positions: np.ndarray) -> CandidateConstraints:
        """The constraints of the queries at `positions`."""
        return replace(
            self,
            excluded_items=self.excluded_items[positions],
            is_restricted=self.is_restricted[positions],
            allowed_items=None if self.allowed_items is None else self.allowed_items[positions],
        )

    def limit_k(self, k: int) -> int:
        """`k`, or less if no list can be that long."""
        if self.allowed_items is not None and self.is_restricted.all():
            k = min(k, int(np.diff(self.allowed_items.indptr).max(initial=1)))
        if self.shared_candidates is not None:
            return min(k, self.shared_candidates.nnz or 1)
        return min(k, len(self.excluded_item_mask))

    def restrict_candidates(
        self, allowed_items: sparse.csr_array, is_restricted: np.ndarray
    ) -> CandidateConstraints:
        """With each query that `is_restricted` also limited to its row of `allowed_items`."""
        if self.allowed_items is not None:
            required_counts = self.is_restricted.astype(np.float32) + is_restricted
            allowed_items = self.allowed_items + allowed_items
            is_in_all = allowed_items.data == required_counts.repeat(np.diff(allowed_items.indptr))
            allowed_items.data = is_in_all.astype(np.float32)
            allowed_items.eliminate_zeros()
        is_restricted = self.is_restricted | is_restricted
        return replace(self, allowed_items=allowed_items, is_restricted=is_restricted)
