"""NGCF (Wang et al., 2019): learned maps of each node's neighbours, the layers concatenated."""

from typing import Any

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.encoders.base import Embeddings, Encoder
from ns4ar_tf.encoders.maps import DenseMap
from ns4ar_tf.encoders.products import normalize_rows
from ns4ar_tf.encoders.propagation import Graph
from ns4ar_tf.encoders.settings import NGCFSettings


class NGCF(Encoder):
    Settings = NGCFSettings

    def __init__(self, data: Interactions, settings: Any = None, seed: int = 0) -> None:
        super().__init__(data, settings, seed)
        dim, layers = self.settings.dim, range(self.settings.layers)
        # `.keras` files store these attributes' names.
        self.sum_maps = [DenseMap(dim, gain=1) for _ in layers]
        self.product_maps = [DenseMap(dim, gain=1) for _ in layers]
        self.dropout = keras.layers.Dropout(self.settings.dropout, seed=seed)

    @property
    def output_dim(self) -> int:
        return self.settings.dim * (self.settings.layers + 1)

    def propagate(
        self, graph: Graph, users: tf.Tensor, items: tf.Tensor, training: bool = False
    ) -> Embeddings:
        user_layers, item_layers = [users], [items]
        for layer in range(self.settings.layers):
            users, items = (
                self._apply_layer(layer, users, graph.to_users(items), training),
                self._apply_layer(layer, items, graph.to_items(users), training),
            )
            user_layers.append(normalize_rows(users))
            item_layers.append(normalize_rows(items))

        def get_padded_layers() -> list[tf.Tensor]:
            dim, last = self.settings.dim, self.settings.layers
            return [
                tf.pad(vectors, [[0, 0], [layer * dim, (last - layer) * dim]])
                for layer, vectors in enumerate(item_layers)
            ]

        return Embeddings(
            tf.concat(user_layers, axis=1), tf.concat(item_layers, axis=1), 1, get_padded_layers
        )

    def _apply_layer(
        self, layer: int, vectors: tf.Tensor, aggregated: tf.Tensor, training: bool
    ) -> tf.Tensor:
        transformed = self.sum_maps[layer](vectors + aggregated)
        transformed += self.product_maps[layer](vectors * aggregated)
        return self.dropout(tf.nn.leaky_relu(transformed), training=training)
