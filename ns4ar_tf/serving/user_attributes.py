"""Reads the user attributes of a request, and gives each query its features."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.ids import normalize_ids
from ns4ar_tf.data.matrices import select_matrix_rows
from ns4ar_tf.data.settings import ReadSettings
from ns4ar_tf.data.vocabulary import UNKNOWN, Vocabulary
from ns4ar_tf.errors import InputError
from ns4ar_tf.scorers.queries import QueryBatch
from ns4ar_tf.serving.item_lists import IdResolver
from ns4ar_tf.serving.model import ServingModel

OPTION = "user_attributes"
ANY_USER = ""  # the id of a row that holds for every query


def read_user_attributes(value: Any, model: ServingModel, settings: ReadSettings) -> AttributeTable:
    """The option `user_attributes` as a table.

    Args:
        value: A dict of cells by column, a dict of those by user, a DataFrame or a file.
        model: Its user table's schema applies, and its ids are checked against.
        settings: How to read a file.
    """
    stored = model.get_user_table(OPTION).table
    if not isinstance(value, Mapping):
        table = AttributeTable.read(value, settings, "user", stored.schema)
        table.check_join(stored.ids, is_update=True)
        return table
    is_nested = {isinstance(entry, Mapping) for entry in value.values()}
    if len(is_nested) > 1:
        raise InputError(f"{OPTION} takes a value for each column, or a dict of those by user.")
    rows = value if is_nested == {True} else {ANY_USER: value}
    names = dict.fromkeys(name for row in rows.values() for name in row)
    columns = {
        str(name): np.array([_format_cell(row.get(name)) for row in rows.values()], object)
        for name in names
    }
    return AttributeTable(normalize_ids(rows), columns, entity="user")


def add_user_features(
    queries: QueryBatch,
    model: ServingModel,
    resolver: IdResolver,
    given: AttributeTable | None,
    is_anonymous: bool,
) -> tuple[QueryBatch, np.ndarray]:
    """`queries` with each user's features, and whether each has a row of attributes.

    Args:
        queries: Those of `resolver.query_ids`.
        model: Has the user table.
        resolver: Receives the ids and cells of `given` that match nothing.
        given: The rows of the request. Each replaces that user's row in the user table.
        is_anonymous: Whether the query ids are only labels, which the user table does not have.
    """
    user_table, ids = model.get_user_table(OPTION), resolver.query_ids.ids
    rows = np.where(is_anonymous, UNKNOWN, user_table.vocabulary.find_indices(ids))
    features, has_row = select_matrix_rows(user_table.features, rows), rows != UNKNOWN
    if given is not None:
        given_features, unmatched_cells = user_table.encode_rows(given)
        resolver.record_unmatched(OPTION, unmatched_cells)
        rows = np.zeros(len(ids), int)
        if given.ids.tolist() != [ANY_USER]:
            rows = Vocabulary("user", resolver.query_ids.resolve_ids(given.ids)).find_indices(ids)
            resolver.record_unmatched(OPTION, np.delete(given.ids, rows[rows != UNKNOWN]))
        is_given = rows != UNKNOWN
        stacked = sparse.vstack([features, given_features], format="csr")
        features = stacked[np.where(is_given, len(ids) + rows, np.arange(len(ids)))]
        has_row |= is_given
    return replace(queries, history=replace(queries.history, user_features=features)), has_row


def _format_cell(cell: Any) -> str:
    if isinstance(cell, list | tuple | set):
        return "|".join(map(_format_cell, cell))
    return "" if cell is None or cell != cell else str(cell).strip()  # NaN differs from itself
