"""Pools: weighted negatives for each user, whose sum estimates the softmax's denominator."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ns4ar_tf.data.matrices import get_row_indices
from ns4ar_tf.sparse_rows import contains_pairs

# Weights are scaled to this total, so a pool's size affects only the variance.
POOL_MASS = 1024
# A per-user negative costs far more than a shared one, so negatives above this count are shared.
MAX_PER_USER_NEGATIVES = 256


@dataclass(frozen=True, eq=False)
class Pool:
    """The negatives of U users."""

    shared_items: np.ndarray  # [P]
    per_user_items: np.ndarray  # [U, K]
    # [items] each item's target weight over its expected count among a user's negatives.
    # These weights make the pool's sum an unbiased estimate.
    importance_weights: np.ndarray

    @classmethod
    def draw(
        cls,
        item_weights: np.ndarray,
        user_count: int,
        shared_count: int,
        per_user_count: int,
        rng: np.random.Generator,
    ) -> Pool:
        """Draw negatives with probability ∝ `item_weights`.

        Args:
            item_weights: [items] positive target weights.
            user_count: The number of users U.
            shared_count: The number of negatives that all users share, capped at the catalogue
                size.
            per_user_count: The number of additional negatives per user.
            rng: The random number generator.
        """
        shared_items, importance_weights = _draw_priority_sample(
            item_weights, min(shared_count, len(item_weights)), rng
        )
        if not per_user_count:
            return cls(shared_items, np.empty((user_count, 0), np.int32), importance_weights)
        cumulative = np.cumsum(item_weights)
        spacing = cumulative[-1] / per_user_count
        points = (np.arange(per_user_count) + rng.random((user_count, per_user_count))) * spacing
        per_user_items = np.searchsorted(cumulative[:-1], points, side="right").astype(np.int32)
        return cls(shared_items, per_user_items, 1 / (1 / importance_weights + 1 / spacing))

    def compute_weights(
        self, clicks: sparse.csr_array, users: np.ndarray, scale: float
    ) -> np.ndarray:
        """Return the importance weights [U, P + K] of the negatives; 0 for a clicked item.

        Args:
            clicks: The users × items matrix of clicks.
            users: [U] user indices.
            scale: Multiplies every weight.
        """
        shared_count = len(self.shared_items)
        weights = np.empty((len(users), shared_count + self.per_user_items.shape[1]), np.float32)
        shared_weights = self.importance_weights[self.shared_items] * scale
        weights[:, :shared_count] = shared_weights.astype(np.float32)
        clicked = clicks[users][:, self.shared_items]
        weights[get_row_indices(clicked), clicked.indices] = 0
        is_clicked = contains_pairs(clicks, users, self.per_user_items)
        weights[:, shared_count:] = (
            self.importance_weights[self.per_user_items] * scale * ~is_clicked
        )
        return weights


def _draw_priority_sample(
    weights: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `size` distinct items, and each item's weight over its inclusion probability.

    Priority sampling (Duffield, Lund and Thorup, 2007) stays unbiased when the sample is most or
    all of the catalogue. An item is included if its priority exceeds the `size`-th largest priority
    of the other items.
    """
    if not size:
        return np.empty(0, np.int32), np.full(len(weights), np.inf)
    priorities = np.append(weights / (1 - rng.random(len(weights))), 0)
    order = np.argpartition(-priorities, size)
    sampled = np.sort(order[:size]).astype(np.int32)
    importance_weights = np.maximum(weights, priorities[sampled].min())
    importance_weights[sampled] = np.maximum(weights[sampled], priorities[order[size]])
    return sampled, importance_weights
