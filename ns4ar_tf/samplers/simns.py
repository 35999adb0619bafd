"""SimNS, read as reinforced negative sampling (Ding et al., 2019), which the paper cites for it.

A generator learns by REINFORCE to draw negatives that are hard and that resemble shown items.
"""

import numpy as np

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.samplers.base import Proposal, Sampler
from ns4ar_tf.samplers.settings import SimNSSettings
from ns4ar_tf.samplers.step import Choice, Step
from ns4ar_tf.sparse_rows import contains_pairs, draw_present

# A shuffled batch's first rows are a random sample of it. Using only those keeps the cost linear.
_KERNEL_SAMPLE_SIZE = 256
_BASELINE_DECAY = 0.9


class SimNS(Sampler):
    Settings = SimNSSettings

    def setup(self) -> None:
        self.generator_users, self.generator_items = (
            self.add_weight(
                shape=(row_count, self.settings.generator_dim),
                initializer=keras.initializers.RandomNormal(0, 0.1, 2 * self.context.seed + side),
                name=f"generator_{side}",
            )
            for side, row_count in enumerate((self.data.n_users, self.data.n_items))
        )
        self.baseline = self.add_state("baseline", (), aggregation="mean")

    def propose(self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator) -> Proposal:
        """Uniform candidates; the last is a shown item where the user has one."""
        candidates = self.unclicked(users, self.settings.candidates, rng)
        shown = draw_present(self.data.shown, users, 1, rng)[:, 0]
        candidates[:, -1] = np.where(shown < 0, candidates[:, -1], shown)
        was_shown = contains_pairs(self.data.shown, users, candidates).astype(np.float32)
        return {"candidates": candidates, "was_shown": was_shown}

    def select(self, step: Step) -> Choice:
        candidates, was_shown = step.batch["candidates"], step.batch["was_shown"]
        logits = tf.reduce_sum(
            tf.gather(self.generator_users, step.users)[:, None]
            * tf.gather(self.generator_items, candidates),
            axis=2,
        )
        slots = tf.argmax(logits + step.gumbel(tf.shape(logits)), axis=1)
        drawn = tf.gather(candidates, slots, batch_dims=1)

        reward = -tf.sigmoid(-step.peek(drawn[:, None])[:, 0])
        if self.data.shown.nnz:
            share = self.settings.kernel_share
            kernel_reward = self._compute_kernel_reward(
                step, drawn, candidates[:, -1], was_shown[:, -1]
            )
            overlap_reward = tf.gather(was_shown, slots, batch_dims=1)
            exposure = (1 - share) * overlap_reward + share * kernel_reward
            reward += self.settings.exposure_weight * exposure
        advantage = tf.stop_gradient(reward - self.baseline)
        self.baseline.assign_add((1 - _BASELINE_DECAY) * tf.reduce_mean(advantage))

        negative_log_probability = tf.nn.sparse_softmax_cross_entropy_with_logits(slots, logits)
        negatives = drawn[:, None]
        return Choice(
            negatives,
            step.score(negatives),
            own_loss=tf.reduce_mean(advantage * negative_log_probability),
        )

    def _compute_kernel_reward(
        self, step: Step, drawn: tf.Tensor, shown: tf.Tensor, is_shown: tf.Tensor
    ) -> tf.Tensor:
        """Return [B] 2 × (mean Gaussian kernel to shown items − that to generated items)."""
        vectors, is_shown = step.item_vectors(drawn), is_shown[:_KERNEL_SAMPLE_SIZE]
        drawn_distances = _compute_squared_distances(vectors, vectors[:_KERNEL_SAMPLE_SIZE])
        shown_distances = _compute_squared_distances(
            vectors, step.item_vectors(shown[:_KERNEL_SAMPLE_SIZE])
        )
        bandwidth = tf.reduce_mean(drawn_distances) + 1e-12  # scales with the embeddings
        shown_similarity = tf.linalg.matvec(tf.exp(-shown_distances / bandwidth), is_shown)
        drawn_similarity = tf.reduce_mean(tf.exp(-drawn_distances / bandwidth), axis=1)
        return 2 * (shown_similarity / tf.maximum(tf.reduce_sum(is_shown), 1) - drawn_similarity)


def _compute_squared_distances(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    squared_norms = tf.reduce_sum(left**2, axis=1, keepdims=True) + tf.reduce_sum(right**2, axis=1)
    return tf.maximum(squared_norms - 2 * tf.matmul(left, right, transpose_b=True), 0)
