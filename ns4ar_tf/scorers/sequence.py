"""The scorer of a sequence model: item vectors, and a query encoder with its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.scorers.base import EPSILON, DenseScorer
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.utils.parallel import split_into_index_batches

# (array namespace, parameters, item vectors [B, length, d], mask [B, length]) -> queries [B, d]
type EncodeFunction = Callable[[Any, dict[str, Any], Any, Any], Any]
_QUERY_BATCH_SIZE = 2048  # bounds the [B, length, d] arrays


@dataclass(frozen=True, eq=False)
class SequenceScorer(DenseScorer):
    """The inner product of an item's vector and the encoding of the query's latest clicks.

    Args:
        items: [items, d], of unit length.
        parameters: The encoder's trained arrays by name.
        encode: The `encode_sequences` of a `SequenceSignal`.
        max_length: How many of the latest clicks the encoder reads.
        query_norm: The length that each query is scaled to. An empty history's query is zero.
    """

    items: np.ndarray
    parameters: dict[str, np.ndarray]
    encode: EncodeFunction
    max_length: int
    query_norm: float

    def encode_queries(self, queries: QueryBatch) -> np.ndarray:
        """[B, d]. Known and unknown users alike are encoded from their history."""
        return self.encode_histories(queries.history)

    def encode_histories(self, history: Interactions) -> np.ndarray:
        """[B, d] for the rows of `history`."""
        sequences = self._get_sequences(history)
        batches = split_into_index_batches(len(sequences), _QUERY_BATCH_SIZE)
        return np.concatenate([self._encode_indices(sequences[batch]) for batch in batches])

    def encode_vectors(self, xp: Any, parameters: dict[str, Any], vectors: Any, mask: Any) -> Any:
        """`encode`, scaled to `query_norm`. The export calls this with TensorFlow's `xp`.

        Args:
            xp: The array namespace.
            parameters: `self.parameters`, as arrays of `xp`.
            vectors: [B, max_length, d], the latest click first. Padding may hold any values.
            mask: [B, max_length], 1.0 at a click and 0.0 at padding.
        """
        queries = self.encode(xp, parameters, vectors * mask[:, :, None], mask)
        norms = xp.sqrt(xp.sum(queries * queries, axis=1, keepdims=True))
        return queries * (mask[:, :1] * self.query_norm / (norms + EPSILON))

    def _encode_indices(self, sequences: np.ndarray) -> np.ndarray:
        mask = (sequences >= 0).astype(np.float32)
        queries = self.encode_vectors(np, self.parameters, self.items[sequences], mask)
        return queries.astype(np.float32, copy=False)

    def _get_sequences(self, history: Interactions) -> np.ndarray:
        """[B, max_length] item indices, the latest first, padded with -1."""
        if (events := history.events) is None:
            items, starts = history.clicks.indices, history.clicks.indptr
        else:
            items, starts = events.items, events.starts
        indices = starts[1:, None] - np.arange(1, self.max_length + 1)
        is_click = indices >= starts[:-1, None]
        sequences = np.full(indices.shape, -1, np.int32)
        sequences[is_click] = items[indices[is_click]]
        return sequences
