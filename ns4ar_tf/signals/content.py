"""How much an item's attributes resemble those of the user's clicks."""

import numpy as np
from scipy import sparse

from ns4ar_tf.scorers.base import EPSILON, compute_norms
from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.signals.base import Signal
from ns4ar_tf.signals.follows import RECENCY_WEIGHTS

_DIMENSIONS = 128


class Content(Signal):
    """The cosine of the features, reduced by a singular value decomposition if they are many."""

    def applies(self) -> bool:
        return self.data.features is not None and self.data.features.nnz > 0

    def fit(self) -> Vectors:
        from sklearn.utils.extmath import randomized_svd

        features = sparse.csr_matrix(self.data.features)
        left_vectors, singular_values, _ = randomized_svd(
            features, min(_DIMENSIONS, *features.shape), random_state=0
        )
        vectors = np.ascontiguousarray(left_vectors * singular_values, np.float32)
        position_weights = None if self.data.events is None else np.sqrt(RECENCY_WEIGHTS)[:, None]
        return Vectors(vectors / (compute_norms(vectors) + EPSILON), places=position_weights)
