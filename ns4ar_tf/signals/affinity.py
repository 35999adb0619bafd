"""How many paths of the graph lead from the user's clicks to an item."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import CLICK
from ns4ar_tf.regions.similarity import compute_graph_similarity
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.signals.base import Signal
from ns4ar_tf.signals.follows import RECENCY_WEIGHTS, get_neighbour_count

AFFINITY_GAIN = 0.1
_SIMILARITIES: WeakKeyDictionary[Interactions, dict[int, sparse.csr_array]] = WeakKeyDictionary()


def get_similarity(data: Interactions, event_type: int = CLICK) -> sparse.csr_array:
    """R̃ᵀR̃ of the pairs of `data` that have `event_type`. It is computed once for all signals."""
    matrices = _SIMILARITIES.setdefault(data, {})
    if event_type not in matrices:
        graph = (
            data if event_type == CLICK else Interactions.from_matrices(data.get_matrix(event_type))
        )
        matrices[event_type] = compute_graph_similarity(graph, get_neighbour_count(data.n_items))
    return matrices[event_type]


class Affinity(Signal):
    """r·R̃ᵀR̃, with r the user's clicks and R̃ the click matrix over the roots of both degrees."""

    def fit(self) -> ItemToItem:
        return ItemToItem(get_similarity(self.data), standardized=True, gain=AFFINITY_GAIN)


class RecentAffinity(Affinity):
    """The same, with the p-th latest click weighing 1/p."""

    def applies(self) -> bool:
        return self.data.has_timestamps

    def fit(self) -> ItemToItem:
        return replace(super().fit(), places=RECENCY_WEIGHTS)


class TunedAffinity(Signal):
    """The affinity as a baseline. Alone, it has no popularity term to lift the common items."""

    choices = {"popularity_power": (0.25, 0, 0.5, 0.75)}

    def fit(self, popularity_power: float = 0) -> ItemToItem:
        item_scale = (self.data.popularity**popularity_power).astype(np.float32)
        return ItemToItem(get_similarity(self.data), item_scale=item_scale)
