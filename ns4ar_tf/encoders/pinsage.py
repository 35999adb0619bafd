"""PinSage (Ying et al., 2018): pools the nodes that short random walks visit most."""

from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.backend import tf
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import get_row_indices
from ns4ar_tf.encoders.base import Embeddings, Encoder
from ns4ar_tf.encoders.maps import DenseMap
from ns4ar_tf.encoders.products import normalize_rows
from ns4ar_tf.encoders.propagation import Edges, Graph
from ns4ar_tf.encoders.settings import PinSageSettings
from ns4ar_tf.regions.similarity import prune_rows
from ns4ar_tf.sparse_rows import draw_present
from ns4ar_tf.utils.parallel import map_slices, split_into_slices

_NODE_BATCH_SIZE = 2048


class PinSage(Encoder):
    Settings = PinSageSettings

    def __init__(self, data: Interactions, settings: Any = None, seed: int = 0) -> None:
        super().__init__(data, settings, seed)
        dim, layers = self.settings.dim, range(self.settings.layers)
        # One linear layer on [self, neighbours], split in two to avoid a concatenation.
        # `.keras` files store these attributes' names.
        self.own_maps = [DenseMap(dim, gain=0.5) for _ in layers]
        self.pooled_maps = [DenseMap(dim, gain=1) for _ in layers]

    def edges(self, data: Interactions) -> Edges:
        return Edges(
            self._compute_visit_frequencies(data.clicks, data.clickers),
            self._compute_visit_frequencies(data.clickers, data.clicks),
        )

    def _compute_visit_frequencies(
        self, adjacency: sparse.csr_array, transpose: sparse.csr_array
    ) -> sparse.csr_array:
        """Return how often three-step random walks from each node visit others at steps 1 and 3."""
        seed, walks = self.rng.integers(2**32), self.settings.walks

        def count_visits(batch: slice) -> sparse.csr_array:
            rng = np.random.default_rng([seed, batch.start])
            starts = np.flatnonzero(np.diff(adjacency.indptr[batch.start : batch.stop + 1]))
            first_hop = draw_present(adjacency, starts + batch.start, walks, rng).ravel()
            second_hop = draw_present(transpose, first_hop, 1, rng).ravel()
            third_hop = draw_present(adjacency, second_hop, 1, rng).ravel()
            rows = np.tile(np.repeat(starts, walks), 2).astype(np.int32)
            visits = sparse.csr_array(
                (np.ones(len(rows), np.float32), (rows, np.append(first_hop, third_hop))),
                shape=(batch.stop - batch.start, adjacency.shape[1]),
            )
            return prune_rows(visits, self.settings.walk_neighbours)

        visit_counts = map_slices(
            count_visits, split_into_slices(adjacency.shape[0], _NODE_BATCH_SIZE), "Random walks"
        )
        frequencies = sparse.vstack(list(visit_counts), format="csr")
        frequencies.data /= frequencies.sum(axis=1)[get_row_indices(frequencies)]
        return frequencies

    def propagate(self, graph: Graph, users: tf.Tensor, items: tf.Tensor) -> Embeddings:
        for layer in range(self.settings.layers):
            users, items = (
                self._apply_layer(layer, users, graph.to_users(items)),
                self._apply_layer(layer, items, graph.to_items(users)),
            )
        return Embeddings(normalize_rows(users), normalize_rows(items), self.settings.score_scale)

    def _apply_layer(self, layer: int, vectors: tf.Tensor, aggregated: tf.Tensor) -> tf.Tensor:
        transformed = self.own_maps[layer](vectors) + self.pooled_maps[layer](aggregated)
        # The last layer is linear: with no negative coordinates, no cosine could be negative.
        return transformed if layer == self.settings.layers - 1 else tf.nn.relu(transformed)
