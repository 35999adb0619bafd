"""A popularity pool drawn separately for each user: NS4AR's cost without its regions."""

import numpy as np

from ns4ar_tf.samplers.base import Proposal
from ns4ar_tf.samplers.pool import MAX_PER_USER_NEGATIVES, Pool
from ns4ar_tf.samplers.popularity import Popularity


class PopularityPerUser(Popularity):
    def propose_pool(
        self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator
    ) -> Proposal:
        size = self.settings.pool
        per_user_count = min(size, MAX_PER_USER_NEGATIVES) if size < self.data.n_items else 0
        pool = Pool.draw(self.item_weights, len(users), size - per_user_count, per_user_count, rng)
        return self.make_pool_proposal(pool, users)
