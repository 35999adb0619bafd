"""Groups the clicks of a log into baskets."""

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import make_binary_matrix
from ns4ar_tf.data.table import InteractionTable, encode_rows, find_group_starts

# If a smaller share of the clicks has another item at its timestamp, the log is a click stream.
_MIN_SIMULTANEOUS_SHARE = 0.1
_WINDOW_SIZE = 3


def make_basket_matrix(data: Interactions) -> sparse.csr_array:
    """Baskets × items, with 1 for each clicked item of a basket.

    A basket is a user's clicks with one basket code, or else with one timestamp, or else all of
    them. In a click stream without codes, it is each window of a user's consecutive clicks.
    """
    table = data.table.select_rows(data.row_mask & data.table.is_click)
    baskets = _number_baskets(table)
    matrix = make_binary_matrix(baskets, table.items, (len(table), data.n_items))
    sizes = np.diff(matrix.indptr)
    is_stream = sizes[sizes > 1].sum() < _MIN_SIMULTANEOUS_SHARE * matrix.nnz
    if is_stream and table.baskets is None:
        return _make_window_matrix(table, data.n_items)
    return matrix[: baskets.max(initial=-1) + 1]


def _number_baskets(table: InteractionTable) -> np.ndarray:
    """The basket index of each row of the sorted `table`."""
    timestamps = np.zeros(len(table)) if table.timestamps is None else table.timestamps
    baskets = np.cumsum(find_group_starts(table.users, timestamps)) - 1
    if table.baskets is None:
        return baskets
    keys = encode_rows(table.users, table.baskets, np.where(table.baskets < 0, baskets, 0))
    return np.unique(keys, return_inverse=True)[1]


def _make_window_matrix(table: InteractionTable, item_count: int) -> sparse.csr_array:
    """For each row of the sorted `table`, its item and those of its user's preceding rows."""
    rows = np.arange(len(table)).repeat(_WINDOW_SIZE)
    members = rows - np.tile(np.arange(_WINDOW_SIZE), len(table))
    members = np.maximum(members, table.users.searchsorted(table.users)[rows])
    return make_binary_matrix(rows, table.items[members], (len(table), item_count))
