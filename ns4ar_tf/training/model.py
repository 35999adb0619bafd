"""The Keras model: an encoder, a sampler and a loss in one train step."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from ns4ar_tf.backend import keras, tf
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.encoders import ENCODERS, serialization, subgraph
from ns4ar_tf.encoders.base import Embeddings
from ns4ar_tf.encoders.products import (
    add_l2_gradient,
    densify_gradient,
    restore_gradient_registry,
)
from ns4ar_tf.encoders.propagation import Operator, RowSubset
from ns4ar_tf.errors import InputError
from ns4ar_tf.losses import LOSSES
from ns4ar_tf.samplers import SAMPLERS
from ns4ar_tf.samplers.base import Context
from ns4ar_tf.samplers.step import Choice, Step
from ns4ar_tf.training.cluster import find_cluster, get_user_shard
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.loop import Batch, DeterministicModel, disable_grappler
from ns4ar_tf.training.negatives import sample_negatives
from ns4ar_tf.training.optimizers import make_optimizer

# If a batch names more of a side's nodes, selecting their edges costs more than it saves.
MAX_SCORED_SHARE = 1 / 6


@contextmanager
def _seed_keras_layers(seed: int) -> Iterator[None]:
    """An initializer or a `Dropout` that is given no seed takes one from Python's `random`."""
    previous_state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(previous_state)


@keras.saving.register_keras_serializable("ns4ar_tf")
class LossModel(DeterministicModel):
    """An encoder, a sampler and a loss, compiled. `trainer.build` makes one with its input.

    Args:
        data: The clicks to learn from.
        config: The run's settings.
        cache_dir: Where the sampler may cache what it precomputes.
    """

    def __init__(self, data: Interactions, config: Config, cache_dir: str | None = None) -> None:
        super().__init__()
        config = config.resolve_for_data(data)
        self.config, self.settings = config, config.training
        settings, cluster = config.training, find_cluster()
        replicas = self.distribute_strategy.num_replicas_in_sync
        sampler_class = SAMPLERS.load(config.run.sampler)
        if sampler_class.remembers_items and (settings.fanout or replicas > 1):
            raise InputError(
                f"{config.run.sampler} carries items from step to step, so it needs the whole "
                "graph on one device. Drop --fanout and --mirrored, and use one worker."
            )
        with _seed_keras_layers(settings.seed):
            self.encoder = ENCODERS.load(config.run.encoder)(data, config.encoder, settings.seed)
            self.encoder.build_layers()
            context = Context(
                batch_size=-(-settings.get_batch_size(data.clicks.nnz) // replicas),
                dim=self.encoder.output_dim,
                seed=settings.seed,
                cache_dir=cache_dir,
                users=get_user_shard(data, cluster.worker, cluster.workers),
            )
            self.sampler = sampler_class(data, config.sampler, context)
        self.ranking_loss = LOSSES.load(settings.loss)(config.loss)
        self.built = True
        self.compile(make_optimizer(settings))
        self.optimizer.build(self.trainable_variables)

    def call(self, batch: Batch, training: bool = False) -> tf.Tensor:
        """The batch's mean loss. The L2 penalty and the sampler's own loss join only its gradient.

        Args:
            batch: One element of the pipeline's dataset.
            training: Whether the encoder's noise and dropout are on.
        """
        tables = [self.encoder.user_table, self.encoder.item_table]
        user_ids, item_ids = ids = [batch.get(f"{side}_nodes") for side in subgraph.SIDES]
        if user_ids is None:
            graph, layer_0 = self.encoder.graph, list(map(tf.convert_to_tensor, tables))
        else:
            graph, layer_0 = (
                subgraph.build_sampled_graph(batch),
                list(map(tf.gather, tables, ids, strict=False)),
            )
        users, items = map(densify_gradient, layer_0)
        inputs = Embeddings(users, items, user_ids=user_ids, item_ids=item_ids)
        clicks = inputs.user_rows(batch["users"]), inputs.item_rows(batch["items"])
        scored = self._select_scored_rows(batch)
        embeddings = self.encoder.propagate_with(graph, users, items, training, clicks, *scored)
        if user_ids is not None:
            embeddings = replace(embeddings, user_ids=user_ids, item_ids=item_ids)

        step = Step(batch, self.ranking_loss.scored(embeddings))
        choice = self.sampler.select(step)
        positive = step.score(step.items[:, None])
        self.step_tensors.update(sample_negatives(step.users, choice, positive))
        loss = self.ranking_loss(positive, choice)
        if tf.is_tensor(choice.own_loss):
            loss += choice.own_loss - tf.stop_gradient(choice.own_loss)
        if self.settings.l2:
            strength = self.settings.l2 / tf.cast(tf.size(step.users), tf.float32)
            loss += add_l2_gradient(layer_0[0], clicks[0], strength)
            loss += add_l2_gradient(
                layer_0[1], inputs.item_rows(_get_regularized_items(step, choice)), strength
            )
        return loss

    @property
    def reads_only_batch_rows(self) -> bool:
        """Whether a step on the whole graph is known to read only the vectors that its batch names.

        A plug-in may read any row.
        """
        run, settings = self.config.run, self.settings
        is_built_in = run.sampler in SAMPLERS.built_in and settings.loss in LOSSES.built_in
        may_read_others = not is_built_in or self.sampler.remembers_items
        return run.encoder == "lightgcn" and not (may_read_others or settings.fanout)

    def _select_scored_rows(self, batch: Batch) -> tuple[RowSubset | None, RowSubset | None]:
        """The users and the items of `batch`. None for a side of which it may name many."""
        if not self.reads_only_batch_rows:
            return None, None
        graph, (user_count, item_count) = self.encoder.graph, self.sampler.data.shape
        if self.sampler.shares_negatives:  # such a batch holds each user's clicks together
            return RowSubset.select(graph.to_users, user_count, batch["users"]), None
        item_keys = "items", *(key for key in self.sampler.item_keys if key in batch)
        items = tf.concat([tf.reshape(batch[key], [-1]) for key in item_keys], axis=0)
        return (
            _select_if_few(graph.to_users, user_count, batch["users"]),
            _select_if_few(graph.to_items, item_count, items),
        )

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """Users [users, d + 1] and items [items, d + 1] whose inner product is the final score.

        The last column adds a bias for each item.
        """
        with disable_grappler():
            users, items = self._vectors_function()
        return users.numpy(), items.numpy()

    @cached_property
    def _vectors_function(self) -> Any:
        bias = self.ranking_loss.item_bias(self.sampler.item_weights)
        bias_column = tf.constant((bias - bias.mean())[:, None], tf.float32)

        @restore_gradient_registry()
        def compute_vectors() -> tuple[tf.Tensor, tf.Tensor]:
            embeddings = self.ranking_loss.scored(self.encoder.embed())
            users = tf.pad(embeddings.users * embeddings.scale, [[0, 0], [0, 1]], constant_values=1)
            return users, tf.concat([embeddings.items, bias_column], axis=1)

        return tf.function(compute_vectors, autograph=False).get_concrete_function()

    def evaluate(self, *args: Any, **options: Any) -> Any:
        """As in Keras. The sampler's state is restored afterwards."""
        saved_states = [(state, state.numpy()) for state in self.sampler.non_trainable_variables]
        try:
            return super().evaluate(*args, **options)
        finally:
            for state, value in saved_states:
                state.assign(value)

    def make_predict_function(self, force: bool = False) -> NoReturn:
        raise InputError("This model predicts nothing from a batch. Score with model.vectors().")

    def get_config(self) -> dict[str, Any]:
        """The settings and the training clicks, from which `from_config` rebuilds the model."""
        return {
            "settings": self.config.to_dict(),
            "data": serialization.serialize_interactions(self.sampler.data),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> LossModel:
        return cls(
            serialization.deserialize_interactions(config["data"]), Config.of(config["settings"])
        )


def _select_if_few(operator: Operator, row_count: int, ids: tf.Tensor) -> RowSubset | None:
    is_few = ids.shape[0] is not None and ids.shape[0] <= MAX_SCORED_SHARE * row_count
    return RowSubset.select(operator, row_count, ids) if is_few else None


def _get_regularized_items(step: Step, choice: Choice) -> tf.Tensor:
    """The clicked items and, unless the negatives are shared, each click's first negative."""
    if choice.rows is None:
        return tf.concat([step.items, choice.items[:, 0]], axis=0)
    return step.items
