"""A scorer is a fitted signal as plain data, which is ranked, stored and exported by its kind."""

import numpy as np

from ns4ar_tf.scorers.queries import QueryBatch

EPSILON = 1e-12


class Scorer:
    """Gives each pair of a query and an item one number."""


class DenseScorer(Scorer):
    """Scores by the inner product of the query's vector and the item's."""

    items: np.ndarray  # [items, d]

    def encode_queries(self, queries: QueryBatch) -> np.ndarray:
        """[B, d]: the vector of each of `queries`."""
        raise NotImplementedError


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    """[B, 1]: the length of each of `vectors`."""
    return np.linalg.norm(vectors, axis=1, keepdims=True)


def get_position_weights(
    weights: np.ndarray, later_counts: np.ndarray, group_sizes: np.ndarray
) -> np.ndarray:
    """Each event's row of `weights`. Events of one timestamp share the mean of their rows.

    Args:
        weights: A row for each position, the latest first. Positions beyond them weigh 0.
        later_counts: For each event, the number of its user's later events.
        group_sizes: For each event, the number of its user's events with its timestamp.
    """
    cumulative = np.insert(np.cumsum(weights, axis=0, dtype=np.float64), 0, 0, axis=0)
    keys, key_indices = np.unique(
        group_sizes.astype(np.int64) << 32 | later_counts, return_inverse=True
    )
    sizes, starts = np.divmod(keys, 1 << 32)  # few are distinct, and a row may be long
    ends, starts = np.minimum(starts + sizes, len(weights)), np.minimum(starts, len(weights))
    means = ((cumulative[ends] - cumulative[starts]).T / sizes).T
    return means.astype(np.float32).take(key_indices, axis=0)
