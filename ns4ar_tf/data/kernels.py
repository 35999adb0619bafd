"""Compiled loops over a sorted table. Import it late: Numba is slow to import."""

import numpy as np

from ns4ar_tf.utils.kernels import compile_kernel


@compile_kernel
def find_first_pairs(users: np.ndarray, items: np.ndarray, item_count: int) -> np.ndarray:
    """Whether each row is the first with its pair of `users`, which ascend, and `items`."""
    last_users = np.full(item_count, -1, np.int32)
    is_first = np.empty(len(users), np.bool_)
    for row in range(len(users)):
        is_first[row] = last_users[items[row]] != users[row]
        last_users[items[row]] = users[row]
    return is_first
