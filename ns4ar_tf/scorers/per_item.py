"""The scorer that ignores the query."""

from dataclasses import dataclass

import numpy as np

from ns4ar_tf.scorers.base import Scorer


@dataclass(frozen=True, eq=False)
class PerItem(Scorer):
    """One score for each item, the same for every query.

    Args:
        scores: [items].
    """

    scores: np.ndarray
