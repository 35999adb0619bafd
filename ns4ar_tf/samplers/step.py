"""The input and the output of `Sampler.select`."""

import itertools
from dataclasses import dataclass
from typing import Any

from ns4ar_tf.backend import tf
from ns4ar_tf.encoders.base import Embeddings
from ns4ar_tf.encoders.products import (
    compute_gathered_products,
    compute_trainable_products,
    take_rows,
)


@dataclass(frozen=True)
class Choice:
    """The negatives selected for a batch of B clicks. Scores come from `Step.score`."""

    items: tf.Tensor  # [B, k] negatives, or [1, k] when the batch shares them all
    scores: tf.Tensor  # [B, k]; mixing two scores is the same as mixing the two embeddings
    weights: tf.Tensor | None = None  # [B, k] importance weights; 0 for a clicked item
    # [B] each click's row in `items`, `scores` and `weights`, if those have one row per user.
    rows: tf.Tensor | None = None
    weak_scores: tf.Tensor | None = None  # [B, p] the scores of weak positives
    weak_weights: tf.Tensor | None = None  # [B, p] their weights; the click's is 1
    own_loss: tf.Tensor | float = 0.0  # an auxiliary loss that trains the sampler's weights

    def by_click(self, values: tf.Tensor) -> tf.Tensor:
        """Expand `values`, which has the rows of `scores`, to one row per click."""
        return values if self.rows is None else tf.gather(values, self.rows)


class Step:
    """The state of one train step.

    Args:
        batch: The proposal, and the keys "users", "items", "epoch" and "seed".
        embeddings: The encoder's output in this step.
    """

    def __init__(self, batch: dict[str, tf.Tensor], embeddings: Embeddings) -> None:
        self.batch = batch
        self.users, self.items, self.epoch = batch["users"], batch["items"], batch["epoch"]
        self.embeddings = embeddings
        # [B, d]: an inner product with an item's vector is that item's score.
        rows = embeddings.user_rows(self.users)
        self.user_vectors = take_rows(embeddings.users, rows) * embeddings.scale
        self._draw_counter = itertools.count()

    def item_vectors(self, items: tf.Tensor, table: tf.Tensor | None = None) -> tf.Tensor:
        """Look up the vectors of `items`.

        Args:
            items: Item indices of any shape.
            table: One of `embeddings.layers()`. None is the final item embeddings.
        """
        table = self.embeddings.items if table is None else table
        return tf.gather(table, self.embeddings.item_rows(items))

    def peek(
        self, items: tf.Tensor, queries: tf.Tensor | None = None, table: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Return the scores [B, M] of `items` without a gradient, for selecting among them.

        Args:
            items: [B, M] item indices.
            queries: [B, d] query vectors. None is `user_vectors`.
            table: One of `embeddings.layers()`. None is the final item embeddings.
        """
        queries = self.user_vectors if queries is None else queries
        table = self.embeddings.items if table is None else table
        return tf.stop_gradient(
            compute_gathered_products(queries, table, self.embeddings.item_rows(items))
        )

    def peek_positive(self) -> tf.Tensor:
        """Return the scores [B, 1] of the clicked items without a gradient."""
        return self.peek(self.items[:, None])

    def score(self, items: tf.Tensor, peeked: tf.Tensor | None = None) -> tf.Tensor:
        """Return the scores [B, k] of `items` with their gradient, for the loss.

        Args:
            items: [B, k] item indices.
            peeked: The same scores from `peek`, to skip the forward computation.
        """
        rows = self.embeddings.item_rows(items)
        return compute_trainable_products(self.user_vectors, self.embeddings.items, rows, peeked)

    def score_vectors(self, vectors: tf.Tensor) -> tf.Tensor:
        """Return the scores [B, 1] of synthetic item `vectors` [B, d], with their gradient."""
        return tf.reduce_sum(self.user_vectors * vectors, axis=1, keepdims=True)

    def score_pool(
        self, pool: tf.Tensor, clicks: tf.Tensor, own: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Return the scores [U, P + K] of a pool, with their gradient.

        Args:
            pool: [P] negatives that all users share.
            clicks: [U] the batch index of one click of each user.
            own: [U, K] additional negatives of each user.
        """
        queries = tf.gather(self.user_vectors, clicks)
        shared = tf.matmul(queries, self.item_vectors(pool), transpose_b=True)
        if own is None or not own.shape[1]:
            return shared
        rows = self.embeddings.item_rows(own)
        return tf.concat(
            [shared, compute_trainable_products(queries, self.embeddings.items, rows)], axis=1
        )

    def choose(self, items: tf.Tensor) -> Choice:
        """Return the `Choice` of the negatives `items` [B, k], scored by `score`."""
        return Choice(items, self.score(items))

    def uniform(self, shape: Any) -> tf.Tensor:
        """Draw a tensor of `shape` from U[0, 1), seeded by the run's seed and the step."""
        return tf.random.stateless_uniform(
            shape, self.batch["seed"] + [0, next(self._draw_counter)]
        )

    def gumbel(self, shape: Any) -> tf.Tensor:
        """Draw Gumbel noise of `shape`: top-k of logits + noise samples without replacement."""
        return -tf.math.log(-tf.math.log(self.uniform(shape) + 1e-20))


def select_hardest(items: tf.Tensor, scores: tf.Tensor, k: int = 1) -> tf.Tensor:
    """Return the [B, k] items with the highest scores, in descending order.

    Args:
        items: [B, M] item indices.
        scores: [B, M] their scores.
        k: The number of items per row.
    """
    if k == 1:  # several times faster than top_k
        return tf.gather(items, tf.argmax(scores, axis=1)[:, None], batch_dims=1)
    return tf.gather(items, tf.math.top_k(scores, k).indices, batch_dims=1)
