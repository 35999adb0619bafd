"""LightGCN (He et al., 2020): the mean of the layers of plain neighbour averaging."""

from collections.abc import Sequence

from ns4ar_tf.backend import tf
from ns4ar_tf.encoders.base import Embeddings, Encoder
from ns4ar_tf.encoders.column_blocks import map_column_blocks
from ns4ar_tf.encoders.products import take_rows
from ns4ar_tf.encoders.propagation import Graph, RowSubset
from ns4ar_tf.encoders.settings import LightGCNSettings


class LightGCN(Encoder):
    Settings = LightGCNSettings

    def propagate(
        self,
        graph: Graph,
        users: tf.Tensor,
        items: tf.Tensor,
        scored: RowSubset | None = None,
        scored_items: RowSubset | None = None,
    ) -> Embeddings:
        subsets = (scored, scored_items) if self.settings.layers else (None, None)
        item_blocks = []  # for each block of columns, its item layers

        def sum_layers(users: tf.Tensor, items: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            user_layers, item_layers = self._compute_layers(graph, users, items, subsets)
            item_blocks.append(item_layers)
            # add_n accumulates into the first input that no other op is reading, so its rounding
            # depends on scheduling unless the last layer is first and other readers wait for it.
            return tf.add_n(user_layers[::-1]), tf.add_n(item_layers[::-1])

        users, items = map_column_blocks(sum_layers, users, items)

        def get_item_layers() -> list[tf.Tensor]:
            with tf.control_dependencies([items]):
                return [tf.concat(blocks, axis=1) for blocks in zip(*item_blocks, strict=True)]

        scale = len(item_blocks[0]) ** -2
        ids = (subset.ids if subset else None for subset in subsets)
        return Embeddings(users, items, scale, get_item_layers, *ids)

    def _compute_layers(
        self, graph: Graph, users: tf.Tensor, items: tf.Tensor, subsets: Sequence[RowSubset | None]
    ) -> list[list[tf.Tensor]]:
        """Return the users' and the items' layers to average, each for its entry of `subsets`."""
        layers, operators = [(users, items)], [graph.to_users, graph.to_items]
        for remaining in reversed(range(self.settings.layers)):
            if not remaining:  # no later layer reads this one, so only the scored rows need it
                pairs = zip(subsets, operators, strict=True)
                operators = [subset.aggregate if subset else whole for subset, whole in pairs]
            users, items = operators[0](items), operators[1](users)
            layers.append((users, items))
        if self.settings.skip_layer_0 and self.settings.layers:
            del layers[0]
        return [
            [take_rows(layer, subset.ids) if subset else layer for layer in earlier] + [last]
            for (*earlier, last), subset in zip(zip(*layers, strict=True), subsets, strict=True)
        ]
