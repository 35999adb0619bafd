"""Deletes users from a run: their ids, events, attributes and vectors."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from ns4ar_tf.data.attributes.encoding import EncodedTable
from ns4ar_tf.data.matrices import get_row_indices
from ns4ar_tf.data.removals import Removals
from ns4ar_tf.data.vocabulary import UNKNOWN
from ns4ar_tf.errors import InputError
from ns4ar_tf.persistence.schema import UpdateState
from ns4ar_tf.runs.finished import FinishedRun
from ns4ar_tf.scorers.base import Scorer
from ns4ar_tf.scorers.vectors import Vectors
from ns4ar_tf.signals import EMBEDDINGS


def apply_removals(run: FinishedRun, removals: Removals) -> FinishedRun:
    """`run` with `removals` in place of its own, and without the data of their users."""
    is_applied, run = run.removals.has_users_of(removals), run.replace_removals(removals)
    if is_applied:
        return run
    model = run.model
    is_removed = removals.find_users(model.users.ids)
    if (sample := model.sampled_users) is None:
        trained_indices = np.sort(model.queries.user_indices[is_removed])
        trained_indices = trained_indices[trained_indices != UNKNOWN]
    else:
        trained_indices = np.flatnonzero(is_removed[sample])
        sample = _renumber_indices(sample[~is_removed[sample]], np.flatnonzero(is_removed))
    if model.user_table:
        model = replace(model, user_table=_delete_attributes(model.user_table, removals))
    if is_removed.any():
        queries = model.queries[np.flatnonzero(~is_removed)]
        user_indices = _renumber_indices(queries.user_indices, trained_indices)
        retriever = model.pipeline.retriever
        signals = {n: _delete_vectors(s, trained_indices) for n, s in retriever.signals.items()}
        model = replace(
            model,
            users=replace(model.users, ids=model.users.ids[~is_removed]),
            pipeline=replace(model.pipeline, retriever=replace(retriever, signals=signals)),
            queries=replace(queries, user_indices=user_indices),
            sampled_users=sample,
        )
        if not (model.sampled_history.table.is_click & model.sampled_history.row_mask).any():
            raise InputError("--remove_users names every user that was learned. Delete the run.")
    if run.load_update_state:
        state = _delete_from_state(run.load_update_state(), removals, trained_indices)
        run = run.replace_update_state(state)
    ranks = {partition: _anonymize_ranks(matrix) for partition, matrix in run.load_ranks().items()}
    return replace(run, model=model, load_ranks=partial(dict, ranks))


def _renumber_indices(indices: np.ndarray, deleted: np.ndarray) -> np.ndarray:
    """What `indices` become when the rows at the sorted indices `deleted` are deleted."""
    return indices - deleted.searchsorted(indices).astype(indices.dtype)


def _delete_vectors(scorer: Scorer, trained_indices: np.ndarray) -> Scorer:
    if not isinstance(scorer, Vectors) or scorer.users is None:
        return scorer
    return replace(scorer, users=np.delete(scorer.users, trained_indices, axis=0))


def _delete_attributes(users: EncodedTable, removals: Removals) -> EncodedTable:
    """`users` without the removed ones, and without the text of a tag that only they had."""
    if (table := removals.filter_user_table(users.table)) is users.table:
        return users
    encoders = [
        encoder.erase_absent_tags(table.get_column(name))
        for name, encoder in zip(table.columns, users.encoders, strict=True)
    ]
    return EncodedTable(table, encoders, users.get_features(table.ids))


def _delete_from_state(
    state: UpdateState, removals: Removals, trained_indices: np.ndarray
) -> UpdateState:
    states = dict(state.warm_start_states)
    if graph_state := states.get(EMBEDDINGS):
        user_table, *other_weights = graph_state.weights
        rows = trained_indices[trained_indices < len(user_table)]  # later users were folded in
        weights = [np.delete(user_table, rows, axis=0), *other_weights]
        states[EMBEDDINGS] = replace(graph_state, weights=weights)
    pending_events = state.pending_events and removals.filter_events(state.pending_events)
    return replace(state, warm_start_states=states, pending_events=pending_events)


def _anonymize_ranks(ranks: sparse.csr_array) -> sparse.csr_array:
    """`ranks` without the held-out items and the order of the users. Its metrics are unchanged."""
    ranks = ranks[np.argsort(ranks.sum(axis=1), kind="stable")]
    rows = get_row_indices(ranks)
    positions = np.arange(len(rows), dtype=np.int32) - ranks.indptr[rows]
    values = ranks.data[np.lexsort((ranks.data, rows))]
    return sparse.csr_array((values, positions, ranks.indptr), ranks.shape)
