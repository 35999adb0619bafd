"""The user's own clicks, where clicking again is a target."""

from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.signals.base import Signal
from ns4ar_tf.signals.time_scales import Timeline


class BoughtBefore(Signal):
    """1 for an item that the user ever clicked."""

    def applies(self) -> bool:
        return self.data.repeats

    def fit(self) -> ItemToItem:
        return ItemToItem()


class BoughtLately(BoughtBefore):
    """How often the user clicked an item, each click decayed by its age."""

    choices = {"life": (6, 2, 20, 0.5, 0.1)}  # over the timeline's recent span

    def fit(self, life: float = 6) -> ItemToItem:
        return ItemToItem(mean_life=life * Timeline(self.data).recent_span, gain=1)
