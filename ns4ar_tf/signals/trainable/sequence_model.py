"""The Keras model that trains a `SequenceSignal`."""

from functools import partial

import numpy as np

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.encoders.products import compute_trainable_products, normalize_rows
from ns4ar_tf.encoders.propagation import Graph, Operator, make_constant_csr, normalize_edges
from ns4ar_tf.losses.softmax import Softmax
from ns4ar_tf.samplers.base import Context
from ns4ar_tf.samplers.ns4ar import NS4AR
from ns4ar_tf.samplers.step import Choice
from ns4ar_tf.signals.trainable.sequence import SequenceSignal
from ns4ar_tf.training.cluster import find_cluster, get_user_shard
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.loop import Batch, DeterministicModel
from ns4ar_tf.training.negatives import sample_negatives
from ns4ar_tf.training.optimizers import make_optimizer
from ns4ar_tf.training.sequence_batches import SequenceBatches
from ns4ar_tf.utils.parallel import split_into_index_batches

_USER_BATCH_SIZE = 8192


class SequenceEncoder(keras.Model):
    """Encodes sequences of clicks as queries, and items as their embeddings.

    Args:
        signal: Provides the interactions, the item features and the query encoder.
        weights: The initial weights, in the order of `signal.split_weights`.
    """

    def __init__(self, signal: SequenceSignal, weights: list[np.ndarray]) -> None:
        super().__init__()
        self.signal = signal
        for array in weights:
            self.add_weight(array.shape, "zeros").assign(array)
        self.dropout = keras.layers.Dropout(signal.dropout_rate, seed=signal.config.training.seed)
        self.graph = Graph.from_edges(normalize_edges(signal.data))
        if (features := signal.features) is not None:
            self.embed_features = Operator(*map(make_constant_csr, (features, features.T.tocsr())))
        self.built = True

    def call(self, sequences: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """Queries [B, d] and items [items, d] of unit length, for item indices [B, length]."""
        tensors = list(map(tf.convert_to_tensor, self.weights))
        table, parameters, feature_table = self.signal.split_weights(tensors)
        if feature_table is not None:
            table += self.embed_features(feature_table)
        items = table + self.graph.to_items(self.graph.to_users(table))
        dropout = partial(self.dropout, training=training)
        queries = self.signal.encode_batch(parameters, items, sequences, dropout)
        return normalize_rows(queries), normalize_rows(items)


class SequenceModel(DeterministicModel):
    """A sequence encoder, trained by a softmax over the region sampler's negatives.

    Args:
        encoder: The encoder to train.
        config: The signal's `model_config`.
        cache_dir: Where the regions may be cached.
    """

    def __init__(self, encoder: SequenceEncoder, config: Config, cache_dir: str | None) -> None:
        super().__init__()
        self.settings, cluster = config.training, find_cluster(config.training.mirrored)
        self.encoder, data = encoder, encoder.signal.data
        users = get_user_shard(data, cluster.worker, cluster.workers)
        context = Context(1, config.encoder.dim, self.settings.seed, cache_dir, users)
        self.sampler = NS4AR(data, config.sampler, context)
        self.ranking_loss, self.scale = Softmax(config.loss), 1 / config.loss.temperature
        self.built = True
        self.compile(make_optimizer(self.settings))
        self.optimizer.build(self.trainable_variables)

    def call(self, batch: Batch, training: bool = False) -> tf.Tensor:
        """The mean loss of a batch of `SequenceBatches`."""
        queries, items = self.encoder(batch["sequences"], training=training)
        queries *= self.scale
        row_items = tf.concat([batch["items"][:, None], batch["user_negatives"]], axis=1)
        row_scores = compute_trainable_products(queries, items, row_items)
        pool_scores = tf.matmul(queries, tf.gather(items, batch["pool"]), transpose_b=True)
        pool_items = tf.tile(batch["pool"][None], [tf.shape(row_items)[0], 1])
        choice = Choice(
            tf.concat([pool_items, row_items[:, 1:]], axis=1),
            tf.concat([pool_scores, row_scores[:, 1:]], axis=1),
            batch["weights"],
        )
        self.step_tensors.update(sample_negatives(batch["users"], choice, row_scores[:, :1]))
        return self.ranking_loss(row_scores[:, :1], choice)

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """Each user's query after their latest click, and the items; the last column is a bias."""
        data = self.sampler.data
        scorer = self.encoder.signal.convert_to_scorer(self.encoder.get_weights())
        batches = split_into_index_batches(data.n_users, _USER_BATCH_SIZE)
        users = np.concatenate([scorer.encode_histories(data.select_users(b)) for b in batches])
        bias = np.log(self.sampler.item_weights, dtype=np.float32)
        users = np.pad(users, ((0, 0), (0, 1)), constant_values=1)
        return users, np.column_stack([scorer.items, bias])


def build_sequence_model(
    signal: SequenceSignal,
    data: Interactions,
    config: Config,
    cache_dir: str | None,
    start_from: list[np.ndarray],
) -> tuple[SequenceModel, SequenceBatches]:
    """The compiled model of `signal` and its input. The other arguments are `trainer.build`'s."""
    cluster = find_cluster(config.training.mirrored)
    with cluster.strategy.scope():
        model = SequenceModel(SequenceEncoder(signal, start_from), config, cache_dir)
    replicas = cluster.strategy.num_replicas_in_sync
    return model, SequenceBatches(
        model.sampler, signal.max_sequence_length, replicas, cluster.workers
    )
