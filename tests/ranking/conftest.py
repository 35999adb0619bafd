from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.scorers.vectors import Vectors


def build_random_case(seed, user_count=30, item_count=300, weights=(0.8, -0.5, 0.7)):
    """A pipeline with each kind of scorer, its signals as dense arrays, and random clicks."""
    rng = np.random.default_rng(seed)
    draws = rng.random((user_count, item_count))
    is_known = draws < 0.2
    users, items = (rng.standard_normal((n, 3), np.float32) for n in (user_count, item_count))
    bias = rng.standard_normal(item_count, np.float32)
    similarity = rng.random((item_count,) * 2) * (rng.random((item_count,) * 2) < 0.1)
    sums = is_known @ similarity
    deviations = sums.std(axis=1, keepdims=True)
    affinities = np.log1p(2 * sums / np.where(deviations, deviations, 1))
    signal_values = np.stack(np.broadcast_arrays(users @ items.T, bias, affinities), axis=2)
    signals = {
        "vectors": Vectors(items, users),
        "bias": PerItem(bias),
        "affinity": ItemToItem(sparse.csr_array(np.float32(similarity)), standardized=True, gain=2),
    }
    known = sparse.csr_array(np.float32(is_known))
    return SimpleNamespace(
        pipeline=RankingPipeline(
            WeightedSumScorer(signals, dict(zip(signals, weights, strict=True)))
        ),
        queries=QueryBatch.from_interactions(Interactions.from_matrices(known)),
        signal_values=signal_values,
        scores=signal_values @ weights,
        known=known,
        is_known=is_known,
        is_held_out=draws > 0.97,
    )


@pytest.fixture(scope="session")
def make_random_case():
    return build_random_case
