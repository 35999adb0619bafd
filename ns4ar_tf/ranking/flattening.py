"""The weighted sum without its item-to-item signals as one inner product, for a vector index."""

import numpy as np

from ns4ar_tf.ranking.weighted_sum import WeightedSumScorer
from ns4ar_tf.scorers.base import DenseScorer
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.utils.parallel import split_into_index_batches

_QUERY_BATCH_SIZE = 4096  # pooling holds a vector for each of their clicks


def encode_in_batches(scorer: DenseScorer, queries: QueryBatch) -> np.ndarray:
    """`scorer.encode_queries` for any number of `queries`."""
    batches = split_into_index_batches(len(queries), _QUERY_BATCH_SIZE)
    return np.concatenate([scorer.encode_queries(queries[positions]) for positions in batches])


def flatten_queries(retriever: WeightedSumScorer, queries: QueryBatch) -> np.ndarray:
    """The weighted vectors of `queries` under `retriever`, concatenated, and then 1."""
    vectors = [
        retriever.weights[name] * encode_in_batches(scorer, queries)
        for name, scorer in retriever.get_weighted(DenseScorer).items()
    ]
    return np.hstack([*vectors, np.ones((len(queries), 1))], dtype=np.float32)


def flatten_items(retriever: WeightedSumScorer, item_count: int) -> np.ndarray:
    """The `item_count` item vectors of `retriever`, concatenated, and then the bias."""
    bias = retriever.compute_bias(item_count)
    vectors = [scorer.items for scorer in retriever.get_weighted(DenseScorer).values()]
    return np.hstack([*vectors, bias[:, None]])
