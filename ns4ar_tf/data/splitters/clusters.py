"""Orders clicks without timestamps so that each user's held-out clicks resemble one session.

Randomly held-out clicks leave the rest of their session in the training data, and a test period
does not. Validation on them therefore overrates co-occurrence, and underrates popularity.
"""

import numpy as np

from ns4ar_tf.data.matrices import make_binary_matrix
from ns4ar_tf.utils.parallel import split_into_slices

_MAX_BATCH_ENTRIES = 2**23  # of a dense users × items array


def compute_anchor_similarities(
    users: np.ndarray, items: np.ndarray, shape: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """Each click's similarity to its user's anchor, a random click, whose own is infinite.

    It is the number of other users who clicked both items, over √(the clicked item's users).

    Args:
        users: The user of each distinct click, ascending.
        items: Its item.
        shape: The numbers of users and items.
        rng: Draws the anchors.
    """
    clicks = make_binary_matrix(users, items, shape)
    clickers, popularity = clicks.T.tocsr(), np.bincount(items)
    _, starts, groups, counts = np.unique(
        users, return_index=True, return_inverse=True, return_counts=True
    )
    anchors, ends = starts + rng.integers(counts), starts + counts
    common_users = np.empty(len(users))
    for batch in split_into_slices(len(anchors), max(1, _MAX_BATCH_ENTRIES // shape[1])):
        cooccurrences = (clickers[items[anchors[batch]]] @ clicks).toarray()
        rows = slice(starts[batch.start], ends[batch.stop - 1])
        common_users[rows] = cooccurrences[groups[rows] - batch.start, items[rows]]
    similarities = (common_users - 1) / np.sqrt(popularity[items])
    similarities[anchors] = np.inf
    return similarities
