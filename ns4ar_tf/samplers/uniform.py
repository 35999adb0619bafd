"""Uniform negatives: a few for each click, or a pool for each user."""

import numpy as np

from ns4ar_tf.backend import tf
from ns4ar_tf.samplers.base import Proposal, Sampler
from ns4ar_tf.samplers.pool import POOL_MASS, Pool
from ns4ar_tf.samplers.settings import UniformSettings
from ns4ar_tf.samplers.step import Choice, Step


class Uniform(Sampler):
    """The base of every sampler that has a pool.

    With a pool, the proposal for B clicks of U distinct users holds:

    - "first" [U]: the index of each user's first click, and "rows" [B]: each click's user in U.
    - "pool" [P]: the negatives that all users share. P may be 0.
    - "own" [U, K]: each user's additional negatives. K may be 0.
    - "weights" [U, P + K]: importance weights, the shared negatives' first; 0 for a clicked item.
    """

    Settings = UniformSettings

    @property
    def shares_negatives(self) -> bool:
        return self.settings.pool > 0

    def propose_pool(
        self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator
    ) -> Proposal:
        """Return the keys "pool", "own" and "weights" of the proposal.

        Args:
            users: [U] distinct user indices.
            items: [B] indices of the batch's clicked items.
            rng: The random number generator.
        """
        pool = Pool.draw(self.item_weights, len(users), self.settings.pool, 0, rng)
        return self.make_pool_proposal(pool, users)

    def make_pool_proposal(self, pool: Pool, users: np.ndarray) -> Proposal:
        """Convert `pool` to a proposal for `users`, with expected weights ∝ `item_weights`."""
        weights = pool.compute_weights(self.data.clicks, users, POOL_MASS / self.item_weights.sum())
        return {"pool": pool.shared_items, "own": pool.per_user_items, "weights": weights}

    def draw(self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator) -> Proposal:
        if not self.shares_negatives:
            return super().draw(users, items, rng)
        # A pool's scores depend on the user alone, so they are computed once for each.
        unique_users, first_indices, rows = np.unique(users, return_index=True, return_inverse=True)
        indices = {"first": first_indices.astype(np.int32), "rows": rows.astype(np.int32)}
        return self.propose_pool(unique_users, items, rng) | indices

    def select(self, step: Step) -> Choice:
        if not self.shares_negatives:
            return super().select(step)
        batch = step.batch
        shared_items, per_user_items = batch["pool"], batch["own"]
        items = shared_items[tf.newaxis]
        if per_user_items.shape[1]:
            items = tf.concat(
                [tf.tile(items, [tf.shape(per_user_items)[0], 1]), per_user_items], axis=1
            )
        scores = step.score_pool(shared_items, batch["first"], per_user_items)
        return Choice(items, scores, batch["weights"], batch["rows"])
