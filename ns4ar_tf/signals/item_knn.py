"""Item-based nearest neighbours, with decay where there are times. It is a baseline."""

from functools import lru_cache

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.regions.similarity import compute_co_click_similarity
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.signals.base import Signal
from ns4ar_tf.signals.time_scales import Timeline


class ItemKNN(Signal):
    """Co-clicks over clicks(source)^a · clicks(target)^b, of each item's strongest neighbours."""

    choices = {
        "target_power": (0.25, 0, 0.5),
        "source_power": (0.5, 1),
        "neighbours": (100, 500),
        "life": (None, 4, 1, 0.25),  # of a click in the history, over the timeline's recent span
    }

    def __init__(self, data: Interactions) -> None:
        super().__init__(data)
        self._get_similarity = lru_cache(maxsize=3)(
            lambda *options: compute_co_click_similarity(data, *options)
        )

    def fit(
        self,
        target_power: float = 0.25,
        source_power: float = 0.5,
        neighbours: int = 100,
        life: float | None = None,
    ) -> ItemToItem:
        scale = np.maximum(self.data.popularity, 1).astype(np.float32) ** -source_power
        similarity = self._get_similarity(target_power, neighbours)
        values = np.repeat(scale, np.diff(similarity.indptr))
        values *= similarity.data
        # The indices are shared, to spare a large copy: a baseline is only ever multiplied.
        matrix = sparse.csr_array((values, similarity.indices, similarity.indptr), similarity.shape)
        if life is None or self.data.events is None:
            return ItemToItem(matrix)
        return ItemToItem(matrix, mean_life=life * Timeline(self.data).recent_span)
