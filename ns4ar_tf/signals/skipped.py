"""Whether the user was shown an item and did not click it."""

from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.signals.base import Signal


class Skipped(Signal):
    """1 for such an item. Its fitted weight may be negative, as in a feed, or positive."""

    def applies(self) -> bool:
        return self.data.shown.nnz > 0

    def fit(self) -> ItemToItem:
        return ItemToItem(source="shown")
