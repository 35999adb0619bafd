"""How much more often than others the users with the same attributes click an item."""

import numpy as np

from ns4ar_tf.scorers.attributes import AttributeVectors
from ns4ar_tf.signals.base import Signal
from ns4ar_tf.utils.parallel import split_into_slices

_MAX_DIMENSIONS = 64
_ITEM_BATCH_SIZE = 8192


class UserAttributes(Signal):
    """The sum over the user's features of log((clicks + s) / (expected clicks + s)).

    The clicks are those on the item by users with the feature, and the expected ones follow from
    the item's overall share. With many features, their principal components are kept.
    """

    def applies(self) -> bool:
        return self.data.user_features is not None and self.data.user_features.nnz > 0

    def fit(self, smoothing: float = 10) -> AttributeVectors:
        """`smoothing` is s: the pseudo-count that shrinks the lift of a rare pair to 1."""
        data, features = self.data, self.data.user_features
        assert features is not None
        click_counts = data.clickers @ features  # [items, features]
        feature_shares = features.T @ data.activity / max(data.clicks.nnz, 1)

        def compute_log_lifts(items: np.ndarray | slice) -> np.ndarray:
            expected = np.outer(data.popularity[items], feature_shares)
            lifts = (click_counts[items].toarray() + smoothing) / (expected + smoothing)
            return np.log(lifts, dtype=np.float32)

        popular_items = np.argsort(-data.popularity, kind="stable")[:_ITEM_BATCH_SIZE]
        sample = compute_log_lifts(popular_items)
        covariance = (sample.T * data.popularity[popular_items]) @ sample
        components = np.linalg.eigh(covariance)[1][:, -_MAX_DIMENSIONS:].astype(np.float32)
        batches = split_into_slices(data.n_items, _ITEM_BATCH_SIZE)
        items = np.concatenate([compute_log_lifts(batch) @ components for batch in batches])
        return AttributeVectors(items, components)
