"""Trains on a sample of a large log's users, and serves every user from their history.

The stages of a run see only the sample. They validate and test its users by their histories too,
so the signals' weights, the reranker and the metrics are those of the queries that are served.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ns4ar_tf.data import Dataset, Split
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.kcore import select_ids
from ns4ar_tf.data.table import TRAIN, InteractionTable
from ns4ar_tf.data.vocabulary import UNKNOWN, Vocabulary
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.runs.ensemble import FittedEnsemble
from ns4ar_tf.runs.protocol import get_storable_data
from ns4ar_tf.runs.reranking import refit_features
from ns4ar_tf.runs.signals import refit_signals
from ns4ar_tf.scorers.per_item import PerItem
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.training.config import Config

# Stored runs whose `train_users` is null rely on these. A user's embedding and queue take about
# as much memory as `_ROWS_PER_USER` rows.
_MAX_TRAINING_ROWS, _ROWS_PER_USER = 15_000_000, 25


@dataclass(frozen=True, eq=False)
class Population:
    """Every user of a log from which a sample was drawn.

    Args:
        user_ids: Each user index's id, as text.
        table: The sorted rows that the run may store, with the item indices of the sample's split.
        sampled_users: The index here of each user of the sample's split.
    """

    user_ids: np.ndarray
    table: InteractionTable
    sampled_users: np.ndarray

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, users: np.ndarray, split: Split, config: Config
    ) -> Population:
        """The population `dataset`, whose sampled `users` were given `split` with `config`."""
        table, storable = dataset.table, get_storable_data(split, config)
        if table.partitions is not None and storable is not split.everything:
            table = table.select_rows(table.partitions <= storable.max_partition)
        item_indices = Vocabulary("item", split.item_ids).get_indices(dataset.item_ids)
        timestamps = table.timestamps if dataset.has_timestamps else None
        table = replace(
            table, items=item_indices[table.items], timestamps=timestamps, partitions=None
        )
        order = Vocabulary("user", dataset.user_ids[users]).get_indices(split.user_ids)
        return cls(dataset.user_ids, table.sort(), users[order])


def draw_users(dataset: Dataset, config: Config) -> np.ndarray | None:
    """The ascending indices of the users of `dataset` that `config` trains on, or None for all."""
    user_count, sample_size = dataset.shape[0], config.run.train_users
    if config.run.serve is False:
        return None
    if sample_size is None:
        size = len(dataset.table) + _ROWS_PER_USER * user_count
        sample_size = -(-user_count * _MAX_TRAINING_ROWS // max(size, 1))
    if not 0 < sample_size < user_count:
        return None
    rng = np.random.default_rng(config.splitting.split_seed)
    return np.sort(rng.choice(user_count, sample_size, replace=False)).astype(np.int32)


def select_sample(dataset: Dataset, users: np.ndarray) -> Dataset:
    """The rows of `users` in `dataset`, with every item."""
    user_mask = np.zeros(dataset.shape[0], bool)
    user_mask[users] = True
    sample = select_ids(dataset, user_mask, np.ones(dataset.shape[1], bool))
    if dataset.has_timestamps:
        return sample
    return replace(sample, table=replace(sample.table, timestamps=None))


def extend_sample(model: ServingModel, user_count: int, seed: int) -> np.ndarray | None:
    """Any `sampled_users` of `model`, and the same share of the new users up to `user_count`."""
    if model.sampled_users is None:
        return None
    known_count = len(model.users)
    draws = np.random.default_rng([seed, known_count]).random(user_count - known_count)
    new_users = known_count + np.flatnonzero(draws < len(model.sampled_users) / known_count)
    return np.append(model.sampled_users, new_users).astype(np.int32)


def add_population(
    model: ServingModel, population: Population, ensemble: FittedEnsemble | None
) -> ServingModel:
    """`model`, which was trained on the sample of `population`, for all of its users.

    Args:
        model: Has the queries of the sample.
        population: The whole log.
        ensemble: That of `model`, whose per-item scorers are counted again over `population`.
            With None, they keep the counts of the sample.
    """
    ids, user_table = population.user_ids, model.user_table
    history = replace(
        model.queries.history,
        table=population.table,
        shape=(len(ids), len(model.items)),
        user_features=user_table.get_features(ids) if user_table else None,
        is_sample=False,
    )
    return replace(
        model,
        users=replace(model.users, ids=ids),
        pipeline=_recount_items(ensemble, history) if ensemble else model.pipeline,
        queries=QueryBatch(history, np.full(len(ids), UNKNOWN, np.int32), TRAIN),
        sampled_users=population.sampled_users,
    )


def _recount_items(ensemble: FittedEnsemble, population: Interactions) -> RankingPipeline:
    data, retriever = replace(ensemble.data, population=population), ensemble.pipeline.retriever
    options = {
        name: chosen
        for name, chosen in ensemble.options.items()
        if isinstance(retriever.signals[name], PerItem)
    }
    retriever = replace(retriever, signals=retriever.signals | refit_signals(options, data))
    reranker = ensemble.pipeline.reranker and refit_features(ensemble.pipeline.reranker, data)
    return replace(ensemble.pipeline, retriever=retriever, reranker=reranker)


def describe_sample(population: Population, split: Split) -> dict[str, Any]:
    """The entry "sample" of metrics.json, for the `split` of the sample of `population`."""
    return {
        "users": len(population.sampled_users),
        "rows": len(split.everything.table),
        "all_users": len(population.user_ids),
        "all_rows": len(population.table),
    }
