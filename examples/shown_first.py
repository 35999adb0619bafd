"""A custom sampler: some negatives are items that the user was shown and did not click.

ns4ar train --data=simulated --out=runs/mine --sampler=examples.shown_first.ShownFirst \
    --shown_share=0.2
"""

import numpy as np

import ns4ar_tf as ns
from ns4ar_tf.samplers.settings import DNSSettings
from ns4ar_tf.sparse_rows import draw_present


class ShownFirst(ns.Sampler):
    class Settings(DNSSettings):
        shown_share: float = ns.setting(0.1, "The share of candidates that were shown.", ge=0, le=1)

    def propose(self, users, items, rng):
        count = self.settings.candidates
        shown = draw_present(self.data.shown, users, count, rng)
        use_shown = rng.random(shown.shape) < self.settings.shown_share
        # The base class replaces each -1 with a uniform unclicked item, then keeps the hardest.
        return {"candidates": np.where(use_shown, shown, -1)}
