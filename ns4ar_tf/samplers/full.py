"""The full softmax: every unclicked item is a negative. It is what a pool estimates."""

import numpy as np

from ns4ar_tf.errors import InputError
from ns4ar_tf.samplers.base import Proposal
from ns4ar_tf.samplers.pool import Pool
from ns4ar_tf.samplers.popularity import Popularity

MAX_SCORES_PER_STEP = 150_000_000  # a step holds about five copies: 3 GB


class Full(Popularity):
    """Uses the whole catalogue as the pool, regardless of the `pool` setting."""

    def setup(self) -> None:
        super().setup()
        data, row_count = self.data, self.context.batch_size
        if self.settings.pool:  # the softmax has a row for each user, other losses for each click
            row_count = max(1, row_count * int(np.count_nonzero(data.activity)) // data.clicks.nnz)
        if (limit_ratio := row_count * data.n_items / MAX_SCORES_PER_STEP) > 1:
            max_batch_size = max(1, int(0.9 * self.context.batch_size / limit_ratio))
            raise InputError(
                f"--sampler=full would score {row_count:,} × {data.n_items:,} items in a step, "
                f"over the limit of {MAX_SCORES_PER_STEP:,}. "
                f"Give --batch_size={max_batch_size} or less."
            )

    @property
    def shares_negatives(self) -> bool:
        return True

    def propose_pool(
        self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator
    ) -> Proposal:
        pool = Pool.draw(self.item_weights, len(users), self.data.n_items, 0, rng)
        return self.make_pool_proposal(pool, users)
