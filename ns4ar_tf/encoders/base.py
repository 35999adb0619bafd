"""The base class of encoders. Used directly, it is matrix factorisation."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.encoders import serialization
from ns4ar_tf.encoders.initializers import make_initial_tables
from ns4ar_tf.encoders.products import compute_inverse_norms, normalize_rows
from ns4ar_tf.encoders.propagation import Edges, Graph, RowSubset, normalize_edges
from ns4ar_tf.encoders.settings import EncoderSettings

type Clicks = tuple[tf.Tensor, tf.Tensor]  # the rows [B] of a batch's users and of their items


@dataclass(frozen=True)
class Embeddings:
    """The score of a pair is `scale` × the inner product of its two rows."""

    users: tf.Tensor  # [users, d]
    items: tf.Tensor  # [items, d]
    scale: float = 1.0  # separate, so that only a batch's rows need scaling
    # Returns each layer's term of `items`. Lazy, because only MixGCF and DENS use them.
    item_layers: Callable[[], list[tf.Tensor]] | None = None
    # The sorted user and item indices of the rows, if a step computes only a subset.
    user_ids: tf.Tensor | None = None
    item_ids: tf.Tensor | None = None

    def cosines(self, scale: float) -> Embeddings:
        """Return embeddings whose score is `scale` × the cosine similarity of these."""

        def compute_layers() -> list[tf.Tensor]:
            inverse_norms = compute_inverse_norms(self.items)
            return [layer * inverse_norms for layer in self.layers()]

        users, items = normalize_rows(self.users), normalize_rows(self.items)
        return replace(self, users=users, items=items, scale=scale, item_layers=compute_layers)

    def layers(self) -> list[tf.Tensor]:
        """Return each layer's term of `items`; the terms sum to `items`."""
        return self.item_layers() if self.item_layers else [self.items]

    def user_rows(self, users: tf.Tensor) -> tf.Tensor:
        """Convert the user indices `users` to rows of `self.users`."""
        return _find_rows(self.user_ids, users)

    def item_rows(self, items: tf.Tensor) -> tf.Tensor:
        """Convert the item indices `items` to rows of `self.items`."""
        return _find_rows(self.item_ids, items)


def _find_rows(ids: tf.Tensor | None, query_ids: tf.Tensor) -> tf.Tensor:
    if ids is None:
        return query_ids
    return tf.reshape(tf.searchsorted(ids, tf.reshape(query_ids, [-1])), tf.shape(query_ids))


class Encoder(keras.Model):
    """A subclass overrides `propagate`, and may override `edges`, `output_dim` and `Settings`.

    Args:
        data: The clicks that make the graph.
        settings: An instance of the class's `Settings`. By default, their defaults.
        seed: Seeds `self.rng`, which initialises the embedding tables.
    """

    Settings: ClassVar[type[EncoderSettings]] = EncoderSettings

    def __init__(self, data: Interactions, settings: Any = None, seed: int = 0) -> None:
        super().__init__()
        self.settings: Any = settings or self.Settings()
        self.data, self.seed = data, seed
        self.rng = np.random.default_rng([seed, 0])
        initializer, dim = self.settings.initializer, self.settings.dim
        users, items = make_initial_tables(initializer, data, dim, self.rng, seed)
        self.user_table = self._add_table("user_table", users)
        self.item_table = self._add_table("item_table", items)
        self.pooling = self.edges(data)
        self.graph = Graph.from_edges(self.pooling)
        self.built = True

    def edges(self, data: Interactions) -> Edges:
        """Return the aggregation weights of the graph of `data`: by default, D^-½ A D^-½."""
        return normalize_edges(data)

    def propagate(self, graph: Graph, users: tf.Tensor, items: tf.Tensor) -> Embeddings:
        """Compute the final embeddings.

        An override may also declare `training` and `clicks`: see `propagate_with`.

        Args:
            graph: Aggregates each node's neighbours.
            users: [users, dim] layer-0 user embeddings.
            items: [items, dim] layer-0 item embeddings.
        """
        return Embeddings(users, items)

    def propagate_with(
        self,
        graph: Graph,
        users: tf.Tensor,
        items: tf.Tensor,
        training: bool = False,
        clicks: Clicks | None = None,
        scored: RowSubset | None = None,
        scored_items: RowSubset | None = None,
    ) -> Embeddings:
        """Call `propagate` with the optional arguments that its signature declares.

        Args:
            graph: The whole graph, or the step's sample of it.
            users: The layer-0 rows of the graph's users.
            items: The layer-0 rows of the graph's items.
            training: Whether noise is enabled. Keras layers get this from the call context.
            clicks: Which rows of `users` and of `items` the batch holds. Given in training.
            scored: If given, the result may hold only these users, and list them in `user_ids`.
            scored_items: The same for items and `item_ids`.
        """
        parameters = inspect.signature(self.propagate).parameters
        optional_arguments = {
            "training": training,
            "clicks": clicks,
            "scored": scored,
            "scored_items": scored_items,
        }
        arguments = {
            name: value for name, value in optional_arguments.items() if name in parameters
        }
        return self.propagate(graph, users, items, **arguments)

    def embed(self, training: bool = False, clicks: Clicks | None = None) -> Embeddings:
        """Call `propagate_with` on the whole graph, passing on `training` and `clicks`."""
        users, items = map(tf.convert_to_tensor, (self.user_table, self.item_table))
        return self.propagate_with(self.graph, users, items, training, clicks)

    def build_layers(self) -> None:
        """Create the weights of layers that build lazily on their first call, such as `Dense`."""
        if not all(layer.built for layer in self.layers):
            self.embed(training=True, clicks=(tf.constant([0]), tf.constant([0])))

    def get_config(self) -> dict[str, Any]:
        settings = self.settings.model_dump(mode="json")
        return {
            "data": serialization.serialize_interactions(self.data),
            "settings": settings,
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Encoder:
        settings = cls.Settings(**config["settings"])
        data = serialization.deserialize_interactions(config["data"])
        encoder = cls(data, settings, config["seed"])
        encoder.build_layers()
        return encoder

    def call(self, inputs: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        """Return all user and item vectors, whose inner product is the score. Ignores `inputs`."""
        embeddings = self.embed()
        return embeddings.users * embeddings.scale, embeddings.items

    @property
    def output_dim(self) -> int:
        """The dimension of the final embeddings."""
        return self.settings.dim

    def _add_table(self, name: str, values: np.ndarray) -> keras.Variable:
        table = self.add_weight(shape=values.shape, initializer="zeros", name=name)
        table.assign(values)
        return table
