"""The scorer whose query encoder reads the user's attributes."""

from dataclasses import dataclass

import numpy as np

from ns4ar_tf.scorers.base import DenseScorer
from ns4ar_tf.scorers.queries import QueryBatch


@dataclass(frozen=True, eq=False)
class AttributeVectors(DenseScorer):
    """A query's vector is the sum of the vectors of its user's features.

    Args:
        items: [items, d].
        feature_vectors: [user features, d].
    """

    items: np.ndarray
    feature_vectors: np.ndarray

    def encode_queries(self, queries: QueryBatch) -> np.ndarray:
        """[B, d]: the vector of each of `queries`, which is zero without attributes."""
        if (features := queries.history.user_features) is None:
            return np.zeros((len(queries), self.items.shape[1]), np.float32)
        return features @ self.feature_vectors
