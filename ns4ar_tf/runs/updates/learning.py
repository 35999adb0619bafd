"""Fits a finished run's signals again, on its interactions and an update's events."""

import math
from dataclasses import replace

from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.attributes.encoding import EncodedTable
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence.run_config import restore_config
from ns4ar_tf.persistence.schema import UpdateState
from ns4ar_tf.runs.cold_start import add_user_table
from ns4ar_tf.runs.ensemble import FittedEnsemble
from ns4ar_tf.runs.ensemble_trainer import EnsembleTrainer
from ns4ar_tf.runs.finished import FinishedRun
from ns4ar_tf.runs.sampling import Population, add_population, extend_sample
from ns4ar_tf.runs.updates.changes import Changes
from ns4ar_tf.runs.updates.deferred_training import (
    count_untrained_clicks,
    should_defer_training,
)
from ns4ar_tf.runs.updates.incremental import IncrementalData
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.serving.model import ServingModel
from ns4ar_tf.training.config import Config
from ns4ar_tf.training.memory import check_available_memory
from ns4ar_tf.training.options import TrainingOptions

_LABEL = "Adding the new clicks"


def learn_events(
    run: FinishedRun, data: IncrementalData, changes: Changes, cache_dir: str | None
) -> FinishedRun:
    """`run` after it has learned `data` and the tables of `changes`. Regions go to `cache_dir`."""
    assert run.load_update_state is not None
    item_table = _merge_tables(run.model.item_table, changes.item_table)
    model, state = _refit_model(
        run.model,
        run.load_update_state(),
        data,
        item_table and item_table.reindex(data.items.ids),
        _encode_user_table(run.model, changes.user_table),
        restore_config(run.config),
        cache_dir,
    )
    return replace(run, model=model).replace_update_state(state).replace_removals(run.removals)


def _encode_user_table(model: ServingModel, rows: AttributeTable | None) -> EncodedTable | None:
    table = _merge_tables(model.user_table.table if model.user_table else None, rows)
    try:
        return EncodedTable.from_table(table) if table else None
    except InputError:  # after deletions no two rows may share a value, which must stop no update
        if model.user_table is None:
            raise
        return model.user_table.merge_rows(rows) if rows else model.user_table


def _merge_tables(
    stored: AttributeTable | None, newer: AttributeTable | None
) -> AttributeTable | None:
    return stored.merge(newer) if stored and newer else newer or stored


def _refit_model(
    model: ServingModel,
    state: UpdateState,
    incremental_data: IncrementalData,
    item_table: AttributeTable | None,
    user_table: EncodedTable | None,
    config: Config,
    cache_dir: str | None,
) -> tuple[ServingModel, UpdateState]:
    """`model` and `state` after a refit on `incremental_data.after`."""
    old_table = model.learned_item_table or model.item_table
    old_features, features = (t.compute_features() if t else None for t in (old_table, item_table))
    if old_features is not None and not old_features.nnz:
        old_features = None
    if old_features is not None and features is not None and not features.nnz:
        raise InputError(
            "With these rows, no two items of the table would share a value, so it would have no "
            "features. Check their columns, or train again without --item_table."
        )
    categories = item_table.get_category_codes() if item_table else {}
    user_features = user_table.get_features(incremental_data.users.ids) if user_table else None
    data = replace(
        incremental_data.after,
        features=features,
        categories=categories,
        user_features=user_features,
    )
    sampled_users = extend_sample(model, data.n_users, config.splitting.split_seed)
    table, data = data.table, data.select_sample(sampled_users)
    if state.trained_features is None:
        state = replace(state, trained_features=old_features)
    ensemble, state = _refit_ensemble(model, state, data, config, cache_dir)
    queries = QueryBatch.from_interactions(data).make_serving_queries(data)
    model = ServingModel(
        incremental_data.users, incremental_data.items, ensemble.pipeline, queries, item_table
    )
    model = add_user_table(model, user_table, config.training.cutoffs[0])
    if sampled_users is not None:
        model = add_population(model, Population(model.users.ids, table, sampled_users), ensemble)
    return model, replace(state, withheld_item_ids=[])


def _refit_ensemble(
    model: ServingModel,
    state: UpdateState,
    data: Interactions,
    config: Config,
    cache_dir: str | None,
) -> tuple[FittedEnsemble, UpdateState]:
    """The signals of `model` on `data`, and the next `state`. The trained ones may be folded in."""
    trainer = EnsembleTrainer(config, TrainingOptions(cache_dir=cache_dir))
    ensemble = FittedEnsemble(
        model.sampled_history, model.pipeline, state.warm_start_states, state.signal_options
    )
    untrained_count = count_untrained_clicks(model, state, data)
    if should_defer_training(model, state, data):
        ensemble = trainer.refit(ensemble, data, "update", _LABEL, None, state.warm_start_states)
        return ensemble, replace(state, untrained_click_count=untrained_count)

    check_available_memory(data, config)
    epoch_fraction = math.sqrt(max(untrained_count, 0) / data.click_count)
    ensemble = trainer.remap_features(ensemble, data, state.trained_features)
    ensemble = trainer.refit(ensemble, data, "update", _LABEL, epoch_fraction)
    return ensemble, UpdateState(
        ensemble.warm_start_states, ensemble.options, [], state.pending_events
    )
