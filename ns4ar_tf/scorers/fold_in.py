"""Vectors for the users and items that are absent from the training data."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.scorers.base import EPSILON, DenseScorer, Scorer, compute_norms
from ns4ar_tf.scorers.vectors import Vectors

_RIDGE = 1e-3  # relative to the inputs' mean square
_FEATURE_RIDGE = 1.0


def add_fold_in(embeddings: Vectors, data: Interactions) -> Vectors:
    """`embeddings` with a linear map from a history to a query, fitted on the trained users.

    The map serves new users for any encoder, and needs no TensorFlow. If `data` is a sample, it
    serves the trained users too, so that they stand for the others in validation and test.

    Args:
        embeddings: The encoder's vectors of users and items.
        data: The encoder's training interactions.
    """
    assert embeddings.users is not None
    is_trained = data.activity > 0
    targets = embeddings.users[is_trained]
    items = impute_cold_item_vectors(embeddings.items, data)
    scorer = Vectors(items, pooling_weights=_compute_pooling_weights(data))
    histories = Interactions.from_matrices(data.clicks[is_trained])
    inputs = scorer.encode_histories(histories).astype(np.float64)
    gram = inputs.T @ inputs
    ridge = (_RIDGE * np.trace(gram) / len(gram) + 1e-12) * np.eye(len(gram))
    mapping = np.linalg.solve(gram + ridge, inputs.T @ targets).astype(np.float32)
    mean_user = targets.mean(axis=0)
    users = None if data.is_sample else np.where(is_trained[:, None], embeddings.users, mean_user)
    return replace(scorer, users=users, mapping=mapping, typical=mean_user)


def extend_embeddings(embeddings: Vectors, data: Interactions) -> Vectors:
    """`embeddings`, which have a fold-in map, for the users and items of `data`, without training.

    Every user is encoded from their history. A new item points to the mean of its users' pools.

    Args:
        embeddings: Its items are the first of those of `data`.
        data: The interactions to cover.
    """
    known_items, known_count = embeddings.items, len(embeddings.items)
    pooling_weights = _compute_pooling_weights(data)
    new_clickers = data.clickers[known_count:]
    users = np.unique(new_clickers.indices)
    weighted_items = known_items * pooling_weights[:known_count, None]
    pools = data.clicks[users][:, :known_count] @ weighted_items
    new_items = new_clickers[:, users] @ (pools / (compute_norms(pools) + EPSILON))
    new_items *= compute_norms(known_items).mean() / (compute_norms(new_items) + EPSILON)
    items = impute_cold_item_vectors(np.concatenate([known_items, new_items]), data)
    return replace(embeddings, items=items, users=None, pooling_weights=pooling_weights)


def fold_in_clicks(scorer: Scorer, before: Interactions, data: Interactions) -> Scorer:
    """The trained `scorer` of the users and items of `before` for those of `data`, a superset."""
    assert isinstance(scorer, DenseScorer)
    item_count = len(scorer.items)
    values: dict = {"items": scorer.items}
    if data.n_items > item_count:
        new_items = extend_embeddings(Vectors(scorer.items), data).items[item_count:]
        values["items"] = np.concatenate([scorer.items, new_items], dtype=np.float32)
    if not isinstance(scorer, Vectors):
        return replace(scorer, **values)  # type: ignore[type-var]
    if (weights := scorer.pooling_weights) is not None:
        values["pooling_weights"] = np.pad(weights, (0, data.n_items - item_count), "median")
    extended = replace(scorer, **values)
    if scorer.users is None:
        return extended

    # As for a request's session events, a user moves as far as the encoding of their history does.
    trained_count = len(scorer.users)
    changed = np.flatnonzero(data.activity[:trained_count] > before.activity[:trained_count])
    vectors = np.pad(scorer.users, ((0, data.n_users - trained_count), (0, 0)))
    vectors[changed] -= scorer.encode_histories(before.select_users(changed))
    users = np.append(changed, np.arange(trained_count, data.n_users))
    vectors[users] += extended.encode_histories(data.select_users(users))
    return replace(extended, users=vectors)


def _compute_pooling_weights(data: Interactions) -> np.ndarray:
    """A click on a popular item is weaker evidence of a user's preferences."""
    weights = (np.maximum(data.popularity, 1) ** -0.5).astype(np.float32)
    if data.is_sample and data.features is None:  # other users click items with untrained vectors
        weights[data.popularity == 0] = 0
    return weights


def impute_cold_item_vectors(vectors: np.ndarray, data: Interactions) -> np.ndarray:
    """`vectors` [items, d], where those of unclicked items are predicted from their features."""
    is_clicked = data.popularity > 0
    if data.features is None or not data.features.shape[1] or is_clicked.all():
        return vectors
    regression = fit_feature_regression(data.features[is_clicked], vectors[is_clicked])
    vectors = vectors.copy()
    vectors[~is_clicked] = regression.predict(data.features[~is_clicked]).reshape(
        -1, vectors.shape[1]
    )
    return vectors


def fit_feature_regression(features: sparse.csr_array, vectors: np.ndarray) -> Any:
    """scikit-learn's ridge regression of items' `vectors` on their `features`, fitted."""
    from sklearn.linear_model import Ridge

    return Ridge(_FEATURE_RIDGE).fit(features, vectors)
