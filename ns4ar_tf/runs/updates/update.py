"""Evaluates a run on later events, and applies an update's changes to it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.errors import InputError, UpdateRejectedError
from ns4ar_tf.persistence.migrations import MISSING_WEIGHTS_MESSAGE
from ns4ar_tf.persistence.run_config import restore_config
from ns4ar_tf.persistence.schema import UpdateState
from ns4ar_tf.regions.cache import clear_cache
from ns4ar_tf.runs.finished import FinishedRun
from ns4ar_tf.runs.protocol import get_max_test_users
from ns4ar_tf.runs.updates import history
from ns4ar_tf.runs.updates.catalogue import change_item_table, change_user_table
from ns4ar_tf.runs.updates.changes import Changes, get_time_range
from ns4ar_tf.runs.updates.deletion import apply_removals
from ns4ar_tf.runs.updates.gate import check_events
from ns4ar_tf.runs.updates.incremental import IncrementalData
from ns4ar_tf.runs.updates.learning import learn_events
from ns4ar_tf.utils.progress import logger


def evaluate_run(run: FinishedRun, events: Dataset, cutoffs: Sequence[int]) -> dict[str, Any]:
    """The metrics of `run` at `cutoffs` on those of `events` that its model does not know."""
    model = run.model
    state = _load_update_state(run)
    before = model.queries.history if run.load_update_state else model.queries.known
    max_users = get_max_test_users(run.config["test_users"], len(model.items))
    report = _align_events(run, state, before, events).evaluate_model(model, cutoffs, max_users)
    if len(events.table) and not report["users"]:
        raise InputError(
            f"{events.name} has no click that is new to the run and by a user whom it knows. "
            "Give the events that came after its training."
        )
    return report


def update_run(
    run: FinishedRun, changes: Changes, cache_dir: str | None, *, force: bool
) -> FinishedRun:
    """`run` after `changes`, with the update's report in its metrics. Only new events are learned.

    Args:
        run: The run to start from. It is not changed.
        changes: The result of `read_changes`. Events that the run has seen are ignored.
        cache_dir: Where regions may be cached.
        force: Whether to learn events that the gate rejects.
    """
    start_time, original = time.perf_counter(), run
    run = apply_removals(run.add_cache_dirs([cache_dir]), changes.removals)
    report: dict[str, Any] = {"added": {"events": 0, "users": 0, "items": 0}}
    incremental_data, should_learn = None, False
    if changes.events is not None:
        run, incremental_data, report = _check_events(run, changes, force)
        has_unlearned_events = run.model.queries.history.table.partitions is not None
        should_learn = has_unlearned_events or len(incremental_data.added_events) > 0
    if not original.removals.has_users_of(changes.removals):
        for directory in (None, *run.config.get("cache_dirs", [])):
            clear_cache(directory)  # an entry's name does not say whose data it is from

    if incremental_data and should_learn:
        run = learn_events(run, incremental_data, changes, cache_dir)
        version = history.get_next_version(run.metrics)
    else:
        run, version = _change_tables(run, changes), history.get_version(run.metrics)
        report["added"]["items"] = len(run.model.items) - len(original.model.items)
    if should_learn or (original.model.item_index and report["added"]["items"]):
        run = replace(run, model=run.model.add_item_index())
    if run.model is not original.model:
        run = replace(run, config=run.config | {"updated": True})
    report |= changes.removal_counts | {"seconds": time.perf_counter() - start_time}
    metrics = history.add_entry(run.metrics, "update", version, **report)
    status = {"status": "learned" if should_learn else "amended", "version": version}
    return replace(run, metrics=run.metrics | metrics | {"update": status | report})


def _check_events(
    run: FinishedRun, changes: Changes, force: bool
) -> tuple[FinishedRun, IncrementalData, dict[str, Any]]:
    """`run` with the events that stay pending, the aligned events, and the report on them."""
    if run.load_update_state is None:
        raise InputError(MISSING_WEIGHTS_MESSAGE)
    assert changes.events is not None
    state, model = run.load_update_state(), run.model
    catalogue = changes.item_table.ids if changes.item_table else ()
    data = _align_events(run, state, model.queries.known, changes.events, catalogue)
    new_events = data.added_events.select_rows(data.is_new)
    time_range, earlier_updates = get_time_range(model), history.get_update_figures(run.metrics)
    gate = check_events(
        new_events, data.before, time_range[1] if time_range else None, earlier_updates
    )
    if gate["violations"] and not force:
        raise UpdateRejectedError(
            f"The log {changes.events.name!r} is far outside the run's history. "
            f"{' '.join(gate['violations'])} Nothing was changed; --force learns it anyway.",
            {"version": history.get_version(run.metrics), "gate": gate},
        )
    for message in gate["violations"] + gate["warnings"]:
        logger.warning("%s: %s", changes.events.name, message)

    training = restore_config(run.config).training
    report = data.evaluate_model(model, training.cutoffs, training.valid_users) | {"gate": gate}
    report["added"] = {
        "events": len(data.added_events),
        "users": len(data.users) - len(model.users),
        "items": len(data.items) - len(model.items) - len(state.withheld_item_ids),
    }
    if data.pending_events:
        report["pending_events"] = len(data.pending_events.table)
    state = replace(state, pending_events=data.pending_events)
    return run.replace_update_state(state), data, report


def _align_events(
    run: FinishedRun, state: UpdateState, before: Interactions, events: Dataset, catalogue: Any = ()
) -> IncrementalData:
    items, _ = run.model.items.add_ids(np.array([*state.withheld_item_ids, *catalogue], object))
    return IncrementalData.from_dataset(
        run.model.users, items, before, events, state.pending_events, run.config["min_count"]
    )


def _change_tables(run: FinishedRun, changes: Changes) -> FinishedRun:
    model = run.model
    if changes.item_table:
        state = _load_update_state(run)
        model, withheld_ids = change_item_table(model, changes.item_table, state.withheld_item_ids)
        if run.load_update_state:
            state = replace(state, withheld_item_ids=withheld_ids)
            run = run.replace_update_state(state)
    if changes.user_table:
        model = change_user_table(model, changes.user_table, run.config["cutoffs"][0])
    return replace(run, model=model)


def _load_update_state(run: FinishedRun) -> UpdateState:
    """That of `run`, or an empty one if it has none."""
    return run.load_update_state() if run.load_update_state else UpdateState({}, {}, [])
