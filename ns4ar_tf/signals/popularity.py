"""How many users clicked an item."""

import numpy as np

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import CLICK
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.signals.base import Signal


def compute_log_popularity(data: Interactions, event_type: int = CLICK) -> np.ndarray:
    """The logarithm of each item's users with `event_type` in `data`. None counts as a half."""
    user_counts = data.count_by_item(
        lambda users: np.bincount(users.get_matrix(event_type).indices, minlength=data.n_items)
    )
    return np.log(np.maximum(user_counts, 0.5), dtype=np.float32)


class Popularity(Signal):
    def fit(self) -> PerItem:
        return PerItem(compute_log_popularity(self.data))
