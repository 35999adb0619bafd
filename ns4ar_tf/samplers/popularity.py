"""Negatives in proportion to a power of their click counts, as in word2vec."""

import numpy as np

from ns4ar_tf.samplers.base import Proposal
from ns4ar_tf.samplers.settings import PopularitySettings
from ns4ar_tf.samplers.uniform import Uniform


class Popularity(Uniform):
    Settings = PopularitySettings

    def setup(self) -> None:
        # Clamped to 1: an item that is never a negative would never have its score lowered.
        counts = np.maximum(self.data.popularity, 1.0)
        self.item_weights = counts**self.settings.popularity_power
        self._cumulative_weights = np.cumsum(self.item_weights)

    def propose(self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator) -> Proposal:
        def draw_items(count: int) -> np.ndarray:
            return np.searchsorted(
                self._cumulative_weights, rng.random(count) * self._cumulative_weights[-1]
            )

        return {"candidates": self.redraw_clicked(users, self.settings.negatives, draw_items)}
