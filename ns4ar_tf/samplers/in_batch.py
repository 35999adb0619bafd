"""In-batch negatives, corrected for their sampling frequency (Yi et al., 2019)."""

import numpy as np

from ns4ar_tf.samplers.base import Proposal
from ns4ar_tf.samplers.pool import Pool
from ns4ar_tf.samplers.popularity import Popularity


class InBatch(Popularity):
    """With `popularity_power` 0 and a pool of the batch's size, as in TensorFlow Recommenders."""

    def propose(self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator) -> Proposal:
        def draw_items(count: int) -> np.ndarray:
            return rng.choice(items, count)

        return {"candidates": self.redraw_clicked(users, self.settings.negatives, draw_items)}

    def propose_pool(
        self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator
    ) -> Proposal:
        shared_items = rng.choice(items, min(self.settings.pool, len(items)), replace=False)
        expected_counts = (
            len(shared_items) * np.maximum(self.data.popularity, 1) / self.data.clicks.nnz
        )
        pool = Pool(
            shared_items, self.unclicked(users, 1, rng), self.item_weights / expected_counts
        )
        proposal = self.make_pool_proposal(pool, users)
        # The uniform fallback item has weight only for a user who clicked the whole pool.
        proposal["weights"][:, -1] *= ~proposal["weights"][:, :-1].any(axis=1)
        return proposal
