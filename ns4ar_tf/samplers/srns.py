"""SRNS (Ding et al., 2020): selects high-score, high-variance negatives from a memory."""

from collections.abc import Callable

import numpy as np

from ns4ar_tf.backend import tf
from ns4ar_tf.encoders.products import compute_gathered_products
from ns4ar_tf.samplers.base import Sampler
from ns4ar_tf.samplers.settings import SRNSSettings
from ns4ar_tf.samplers.step import Choice, Step, select_hardest

_HISTORY_EPOCHS = 5


class SRNS(Sampler):
    Settings = SRNSSettings
    remembers_items = True

    def setup(self) -> None:
        n_users, n_items, dim = self.data.n_users, self.data.n_items, self.context.dim
        memory = np.zeros((n_users, self.settings.memory), np.int32)
        users = np.flatnonzero(self.data.activity < n_items)
        rng = np.random.default_rng([self.context.seed, 1])
        memory[users] = self.unclicked(users, self.settings.memory, rng)
        self.memory = self.add_state("memory", memory.shape, "int32")
        self.memory.assign(memory)
        # Past embeddings, not past scores: an item that is new to the memory has a history too.
        epochs = range(_HISTORY_EPOCHS)
        self.past_users = [self.add_state(f"users_{slot}", (n_users, dim)) for slot in epochs]
        self.past_items = [self.add_state(f"items_{slot}", (n_items, dim)) for slot in epochs]

    def end_epoch(self, epoch: int, vectors: Callable[[], tuple[np.ndarray, np.ndarray]]) -> None:
        users, items = (side[:, :-1] for side in vectors())
        for slot in [epoch % _HISTORY_EPOCHS] if epoch else range(_HISTORY_EPOCHS):
            self.past_users[slot].assign(users)
            self.past_items[slot].assign(items)

    def select(self, step: Step) -> Choice:
        settings = self.settings
        memory_items = tf.gather(self.memory, step.users)
        all_items = tf.concat([memory_items, step.batch["candidates"]], axis=1)
        scores = step.peek(all_items)

        compared_items = tf.concat([step.items[:, None], memory_items], axis=1)
        past_scores = tf.stack(
            [
                compute_gathered_products(tf.gather(users, step.users), items, compared_items)
                for users, items in zip(self.past_users, self.past_items, strict=True)
            ]
        )
        score_std = tf.math.reduce_std(
            tf.sigmoid(past_scores[:, :, 1:] - past_scores[:, :, :1]), axis=0
        )
        warmup_factor = tf.minimum(1.0, tf.cast(step.epoch, tf.float32) / settings.warmup_epochs)
        hardness = tf.sigmoid(scores[:, : settings.memory] - step.peek_positive())
        negatives = select_hardest(
            memory_items, hardness + settings.variance_weight * warmup_factor * score_std
        )

        logits = scores / settings.memory_temperature + step.gumbel(tf.shape(scores))
        self._update_memory(step.users, select_hardest(all_items, logits, settings.memory))
        return step.choose(negatives)

    def _update_memory(self, users: tf.Tensor, items: tf.Tensor) -> None:
        # One update per user: scatter with duplicate indices is not deterministic.
        unique_users, groups = tf.unique(users)
        first_indices = tf.math.unsorted_segment_min(
            tf.range(tf.size(users)), groups, tf.size(unique_users)
        )
        self.memory.assign(
            tf.tensor_scatter_nd_update(
                self.memory, unique_users[:, None], tf.gather(items, first_indices)
            )
        )
