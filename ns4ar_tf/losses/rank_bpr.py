"""BPR against the hardest of M negatives, estimated from a weighted pool."""

from collections.abc import Callable

from ns4ar_tf.backend import tf
from ns4ar_tf.encoders.products import densify_gradient
from ns4ar_tf.losses.base import Loss
from ns4ar_tf.losses.settings import RankBPRSettings
from ns4ar_tf.samplers.step import Choice

# Each row may lose this much probability, from its lowest scores. At the defaults, that removes
# nearly half of the terms.
MAX_TRUNCATED_PROBABILITY = 1e-3
_MAX_EXPONENT = 20.0  # above it, softplus(x) equals x in float32


class RankBPR(Loss):
    """Σ P(the negative is the hardest of `hardest_of` draws) · ln(1 + exp(negative − positive)).

    With a pool of the whole catalogue and equal weights, it is the expected loss of DNS.
    """

    Settings = RankBPRSettings

    def call(self, positive: tf.Tensor, choice: Choice) -> tf.Tensor:
        weights = tf.ones_like(choice.scores) if choice.weights is None else choice.weights
        indices, probabilities = compute_hardest_probabilities(
            tf.stop_gradient(choice.scores), weights, self.settings.hardest_of
        )
        negatives = choice.by_click(_gather_flat(choice.scores, indices))
        differences = negatives[:, None] - positive[:, :, None]
        return _sum_softplus(differences, choice.by_click(probabilities)[:, None])


def compute_hardest_probabilities(
    scores: tf.Tensor, weights: tf.Tensor, draw_count: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Compute the probability that a negative has the highest score of `draw_count` draws.

    Args:
        scores: [U, k] the negatives' scores. Of equal scores, the first counts as the highest.
        weights: [U, k] their relative probabilities in one draw. A row of zeros returns zeros.
        draw_count: The number of draws, with replacement.

    Returns:
        Indices [U, t] into the flattened `scores`, by descending score, and their probabilities.
        The last k − t negatives of each row have at most `MAX_TRUNCATED_PROBABILITY` in total.
    """
    row_count, column_count = tf.unstack(tf.shape(scores))
    row_starts = column_count * tf.range(row_count)[:, None]
    indices = tf.math.top_k(scores, column_count).indices + row_starts
    cumulative = tf.cumsum(_gather_flat(weights, indices), axis=1, reverse=True)
    # The maximum's distribution function is that of one draw, to the power `draw_count`.
    distribution = tf.math.divide_no_nan(cumulative, cumulative[:, :1]) ** draw_count
    probabilities = distribution - tf.pad(distribution[:, 1:], [[0, 0], [0, 1]])
    is_needed = tf.reduce_max(distribution, axis=0) > MAX_TRUNCATED_PROBABILITY
    needed_count = tf.maximum(tf.math.count_nonzero(is_needed, dtype=tf.int32), 1)
    return indices[:, :needed_count], probabilities[:, :needed_count]


def _gather_flat(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(densify_gradient(tf.reshape(values, [-1])), indices)


def _sum_softplus(differences: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Return Σ weight·softplus(difference) over the last axis. `weights` get no gradient.

    The backward pass reuses the exponentials, which `tf.nn.softplus` would compute again.
    """

    @tf.custom_gradient
    def compute_fused(differences: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        exponentials = tf.exp(tf.minimum(differences, _MAX_EXPONENT))
        denominators = exponentials + 1
        terms = tf.maximum(tf.math.log(denominators), differences)

        def backward(upstream: tf.Tensor) -> tf.Tensor:
            return exponentials / denominators * weights * tf.expand_dims(upstream, -1)

        return tf.reduce_sum(terms * weights, axis=-1), backward

    return compute_fused(differences)
