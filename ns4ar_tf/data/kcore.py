"""The k-core filter."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.matrices import get_row_indices


def find_k_core(
    clicks: sparse.csr_array,
    min_count: int,
    exempt_users: np.ndarray | bool = False,
    exempt_items: np.ndarray | bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the users and items in the largest subgraph where each has enough clicks.

    Args:
        clicks: Users × items.
        min_count: The minimum number of clicks.
        exempt_users: A mask of the users who stay however few their clicks.
        exempt_items: The same for items.
    """
    users, items = get_row_indices(clicks), clicks.indices
    while True:
        user_mask = exempt_users | (np.bincount(users, minlength=clicks.shape[0]) >= min_count)
        item_mask = exempt_items | (np.bincount(items, minlength=clicks.shape[1]) >= min_count)
        click_mask = user_mask[users] & item_mask[items]
        if click_mask.all():
            return user_mask, item_mask
        users, items = users[click_mask], items[click_mask]


def select_ids(dataset: Dataset, user_mask: np.ndarray, item_mask: np.ndarray) -> Dataset:
    """`dataset` with only the users of `user_mask`, the items of `item_mask`, and their rows."""
    table = dataset.table
    table = table.select_rows(user_mask[table.users] & item_mask[table.items])
    users = (np.cumsum(user_mask, dtype=np.int32) - 1)[table.users]
    items = (np.cumsum(item_mask, dtype=np.int32) - 1)[table.items]
    return replace(
        dataset,
        user_ids=dataset.user_ids[user_mask],
        item_ids=dataset.item_ids[item_mask],
        table=replace(table, users=users, items=items),
    )
