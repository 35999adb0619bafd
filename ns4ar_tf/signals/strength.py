"""Signals from the weights of the clicks, such as quantities, watch times or ratings."""

import numpy as np

from ns4ar_tf.data.table import CLICK
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.signals.affinity import AFFINITY_GAIN, get_similarity
from ns4ar_tf.signals.base import Signal

_PRIOR_CLICKS = 5  # a pseudo-count for each item, at the mean strength


class _StrengthSignal(Signal):
    """A click's strength is the square root of its weight, which compresses a heavy tail."""

    def applies(self) -> bool:
        weights = self.data.get_events(CLICK).weights
        return weights is not None and weights.min() < weights.max()

    def _compute_strengths(self) -> np.ndarray:
        weights = self.data.get_events(CLICK).weights
        assert weights is not None
        return np.sqrt(weights)


class WeightedAffinity(_StrengthSignal):
    """The affinity, with each of the user's clicks multiplied by its strength."""

    def fit(self) -> ItemToItem:
        matrix = get_similarity(self.data)
        return ItemToItem(matrix, standardized=True, gain=AFFINITY_GAIN, uses_weights=True)


class WeightedHistory(_StrengthSignal):
    """The total strength of the user's own clicks on an item."""

    def applies(self) -> bool:
        return self.data.repeats and super().applies()

    def fit(self) -> ItemToItem:
        return ItemToItem(gain=1 / float(self._compute_strengths().mean()), uses_weights=True)


class MeanWeight(_StrengthSignal):
    """The logarithm of the mean strength of an item's clicks, over that of all clicks."""

    def fit(self) -> PerItem:
        items, strengths = self.data.get_events(CLICK).items, self._compute_strengths()
        totals = np.bincount(items, strengths / strengths.mean(), self.data.n_items)
        counts = np.bincount(items, minlength=self.data.n_items)
        return PerItem(np.log((totals + _PRIOR_CLICKS) / (counts + _PRIOR_CLICKS)))
