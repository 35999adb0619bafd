"""The reference implementation of the queues, on NetworkX: the test oracle of `queues.py`."""

import math
from collections import Counter
from functools import cache

import networkx as nx
import numpy as np

from ns4ar_tf.data.graph import convert_to_graph
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.regions.settings import QueueSettings
from ns4ar_tf.regions.similarity import compute_item_similarity, limit_neighbours

type Node = tuple[str, int]


class NetworkXEngine:
    """Implements the interface of `SparseEngine`, and ignores `hub_cap`."""

    def __init__(self, data: Interactions, settings: QueueSettings) -> None:
        self.width = settings.get_queue_width(data.n_items)
        self._settings = settings
        self._neighbours = limit_neighbours(settings.neighbours, data.n_items)
        self._click_graph = convert_to_graph(data)
        self._impression_graph = convert_to_graph(
            Interactions.from_matrices(data.clicks + data.shown)
        )
        # AdaSim is a matrix recursion, so both engines share its implementation.
        self._adasim = (
            compute_item_similarity(data, settings) if settings.similarity == "adasim" else None
        )
        self._get_similarities = cache(self._compute_similarities)

    def _compute_similarities(self, item: Node) -> dict[Node, float]:
        """Return the paper's weight_ij from `item` to its `neighbours` most similar items."""
        if self._adasim is not None:
            row = self._adasim[[item[1]]]
            return {("item", j): w for j, w in zip(row.indices, row.data.tolist(), strict=True)}
        graph = self._click_graph
        pairs = [(item, other) for other in nx.descendants_at_distance(graph, item, 2)]
        ratios = {j: ratio for _, j, ratio in nx.adamic_adar_index(graph, pairs)}
        if self._settings.similarity == "normalized":
            power = self._settings.similarity_power
            weights = {
                j: ratio / math.sqrt(graph.degree[item]) / graph.degree[j] ** power
                for j, ratio in ratios.items()
            }
        else:
            weights = {
                j: rate * math.log1p(ratios[j]) + ratios[j] * math.log1p(rate)
                for _, j, rate in nx.adamic_adar_index(self._impression_graph, pairs)
            }
        rounded = {j: float(np.float32(weight)) for j, weight in weights.items()}
        top_items = sorted(rounded, key=lambda j: (-rounded[j], j))[: self._neighbours]
        return {j: rounded[j] for j in top_items}

    def _compute_queue(self, user: Node) -> list[tuple[int, float]]:
        """Return the (item, affinity) pairs of `user`, nearest first."""
        affinity: Counter[Node] = Counter()
        for clicked_item in self._click_graph[user]:
            affinity.update(self._get_similarities(clicked_item))
        queue: list[Node] = []
        for hop, layer in enumerate(nx.bfs_layers(self._click_graph, user)):
            if hop >= 3 and hop % 2:
                queue += sorted(
                    layer, key=lambda j: (-np.float32(affinity[j]), -self._click_graph.degree[j], j)
                )
            if len(queue) >= self.width:
                break
        return [(item[1], affinity[item]) for item in queue[: self.width]]

    def compute_queues(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        items = np.zeros((len(users), self.width), np.int32)
        affinities = np.zeros(items.shape, np.float32)
        lengths = np.zeros(len(users), np.int32)
        for row, user in enumerate(users):
            queue = self._compute_queue(("user", int(user)))
            lengths[row] = len(queue)
            for rank, (item, affinity) in enumerate(queue):
                items[row, rank], affinities[row, rank] = item, affinity
        return items, affinities, lengths
