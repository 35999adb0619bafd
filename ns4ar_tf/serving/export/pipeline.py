"""`RankingPipeline` as TensorFlow operations, for the SavedModel."""

from collections.abc import Mapping

import numpy as np

from ns4ar_tf.backend import tf
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.ranking.reranker import MAX_STANDARD_SCORE, NeuralReranker
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.serving.export.scorers import ExportedScorers
from ns4ar_tf.serving.export.tensors import ExportedQueries, SparseEntries, make_variable


class ExportedPipeline(tf.Module):
    """`pipeline` for the known `users` and for histories, without the items in `is_removed`."""

    def __init__(
        self, pipeline: RankingPipeline, users: QueryBatch, is_removed: np.ndarray
    ) -> None:
        super().__init__()
        retriever, reranker = pipeline.retriever, pipeline.reranker
        signals = retriever.get_used_scorers(reranker.input_names if reranker else ())
        self.signals = ExportedScorers(signals, users)
        self.weights = {
            name: float(retriever.weights[name])
            for name, scorer in signals.items()
            if retriever.weights.get(name) and not isinstance(scorer, PerItem)
        }
        bias = retriever.compute_bias(users.history.n_items)
        self.bias = make_variable(np.where(is_removed, -np.inf, bias))
        self.reranker = ExportedReranker(reranker, users) if reranker else None

    def get_event_types(self) -> set[int]:
        """The event types that the scorers read of a known user."""
        feature_types = self.reranker.features.get_event_types() if self.reranker else set()
        return self.signals.get_event_types() | feature_types

    def compute_scores(self, queries: ExportedQueries, excluded: SparseEntries | None) -> tf.Tensor:
        """[B, items]: the final scores for `queries`, with −inf where `excluded`."""
        shape = tf.stack([queries.batch_size, self.bias.shape[0]])
        signal_scores = {name: self.signals.compute_scores(name, queries) for name in self.weights}
        total = tf.broadcast_to(self.bias, shape)
        for name, scores in signal_scores.items():
            total += self.weights[name] * scores
        if excluded is not None:
            total = tf.where(excluded.to_dense(shape) > 0, -np.inf, total)
        if self.reranker is None:
            return total
        return self.reranker.adjust_scores(total, queries, self.signals, signal_scores)


class ExportedReranker(tf.Module):
    """`reranker` for the known `users` and for histories."""

    def __init__(self, reranker: NeuralReranker, users: QueryBatch) -> None:
        super().__init__()
        self.features = ExportedScorers(reranker.features, users)
        self.signal_names = reranker.input_names[: reranker.signal_count]
        self.feature_names = list(reranker.features)
        self.candidate_count = min(reranker.candidate_count, users.history.n_items)
        self.input_means = make_variable(reranker.input_means)
        self.input_deviations = make_variable(reranker.input_deviations)
        self.linear, self.output = make_variable(reranker.linear), make_variable(reranker.output)
        self.hidden = make_variable(reranker.hidden)
        self.hidden_bias = make_variable(reranker.hidden_bias)

    def adjust_scores(
        self,
        scores: tf.Tensor,
        queries: ExportedQueries,
        signals: ExportedScorers,
        signal_scores: Mapping[str, tf.Tensor],
    ) -> tf.Tensor:
        """[B, items]: the candidates are reranked, and the other items stay below them.

        Args:
            scores: [B, items], retrieval's.
            queries: Whom they are for.
            signals: The retriever's scorers.
            signal_scores: [B, items] for each of `signals` that retrieval has computed.
        """
        candidate_scores, candidates = tf.math.top_k(scores, self.candidate_count)
        rows = tf.repeat(tf.range(queries.batch_size), self.candidate_count)
        items = tf.reshape(candidates, [-1])
        pairs = tf.stack([rows, items], 1)
        inputs = [
            tf.gather_nd(signal_scores[name], pairs)
            if name in signal_scores
            else signals.score_pairs(name, queries, rows, items)
            for name in self.signal_names
        ]
        inputs += [self.features.score_pairs(n, queries, rows, items) for n in self.feature_names]
        adjustments = tf.reshape(self._apply_network(tf.stack(inputs, 1)), tf.shape(candidates))
        eligible_adjustments = tf.where(candidate_scores > -np.inf, adjustments, 0.0)
        tail_adjustments = tf.minimum(tf.reduce_min(eligible_adjustments, 1, keepdims=True), 0.0)
        return tf.tensor_scatter_nd_update(
            scores + tail_adjustments, pairs, tf.reshape(candidate_scores + adjustments, [-1])
        )

    def _apply_network(self, inputs: tf.Tensor) -> tf.Tensor:
        standard_scores = (inputs - self.input_means) / self.input_deviations
        z = tf.clip_by_value(standard_scores, -MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        activations = tf.nn.relu(tf.matmul(z, self.hidden) + self.hidden_bias)
        return tf.linalg.matvec(z, self.linear) + tf.linalg.matvec(activations, self.output)
