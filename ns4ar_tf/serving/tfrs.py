"""A TensorFlow Recommenders task that trains any two-tower model on NS4AR's negatives.

Set TF_USE_LEGACY_KERAS=1 before importing TensorFlow, as TensorFlow Recommenders requires.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow_recommenders as tfrs

from ns4ar_tf.backend import tf
from ns4ar_tf.data import load
from ns4ar_tf.data.vocabulary import Vocabulary
from ns4ar_tf.encoders.base import Embeddings
from ns4ar_tf.losses import LOSSES
from ns4ar_tf.samplers.base import Context
from ns4ar_tf.samplers.ns4ar import NS4AR
from ns4ar_tf.samplers.settings import NS4ARSettings
from ns4ar_tf.samplers.step import Choice, select_hardest


class RegionRetrieval(tfrs.tasks.Task):
    """A replacement for `tfrs.tasks.Retrieval`.

    Args:
        clicks: The training log, as `load` takes it.
        loss: A loss's name, import path or class.
        seed: Seeds the draws.
        cache_dir: Where the regions are cached.
        **settings: Those of the ns4ar sampler's regions and per-click draw.
    """

    def __init__(
        self,
        clicks: Any,
        loss: Any = "bpr",
        seed: int = 0,
        cache_dir: str | None = None,
        **settings: Any,
    ) -> None:
        dataset = load(clicks)
        self._loss = LOSSES.load(LOSSES.get_name(loss))()
        self._users = Vocabulary("user", dataset.user_ids)
        self._item_ids = dataset.item_ids
        self._rng = np.random.default_rng(seed)
        context = Context(batch_size=1, dim=1, seed=seed, cache_dir=cache_dir)
        per_click_settings: dict[str, Any] = {"pool": 0, "shown_weight": 0}
        self._sampler = NS4AR(
            dataset.interactions(), NS4ARSettings(**settings | per_click_settings), context
        )

    def candidates(self, users: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Unclicked items' ids [B, M] as text, and which of `users` have any [B]."""
        candidate_count = self._sampler.settings.candidates

        def draw_candidates(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            user_indices, data = self._users.get_indices(ids), self._sampler.data
            has_candidates = data.activity[user_indices] < data.n_items
            drawn = np.zeros((len(user_indices), candidate_count), np.int32)
            eligible_users = user_indices[has_candidates]
            drawn[has_candidates] = self._sampler.draw(eligible_users, eligible_users, self._rng)[
                "candidates"
            ]
            return self._item_ids[drawn], has_candidates

        items, has_candidates = tf.numpy_function(draw_candidates, [users], [tf.string, tf.bool])
        return tf.ensure_shape(items, [None, candidate_count]), tf.ensure_shape(
            has_candidates, [None]
        )

    def __call__(
        self,
        users: tf.Tensor,
        query_embeddings: tf.Tensor,
        candidate_embeddings: tf.Tensor,
        item_model: Callable[[tf.Tensor], tf.Tensor],
    ) -> tf.Tensor:
        """The mean loss of B clicks. `item_model` maps item ids, as text, to their vectors."""

        def compute_scores(vectors: tf.Tensor) -> tf.Tensor:
            scored = self._loss.scored(Embeddings(query_embeddings[:, None], vectors))
            return tf.reduce_sum(scored.users * scored.scale * scored.items, axis=2)

        def embed_items(items: tf.Tensor) -> tf.Tensor:
            vectors = item_model(tf.reshape(items, [-1]))
            return tf.reshape(vectors, [-1, items.shape[1], vectors.shape[-1]])

        candidates, has_candidates = self.candidates(users)
        negatives = select_hardest(
            candidates, compute_scores(embed_items(candidates)), self._sampler.settings.negatives
        )
        choice = Choice(negatives, compute_scores(embed_items(negatives)))
        positive_scores = compute_scores(candidate_embeddings[:, None])
        return self._loss(
            positive_scores, choice, sample_weight=tf.cast(has_candidates, tf.float32)
        )
