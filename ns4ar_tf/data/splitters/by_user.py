"""Splitters that hold out a share of each user's clicks, by time or at random.

The partition of a row that is no click never depends on which clicks are held out.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import get_row_indices, make_binary_matrix
from ns4ar_tf.data.splitters.clusters import compute_anchor_similarities
from ns4ar_tf.data.splitters.settings import SplitSettings
from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.data.table import (
    IMPRESSION,
    TEST,
    TRAIN,
    VALID,
    InteractionTable,
    encode_rows,
    find_group_starts,
)

HELD_OUT_SHARE = 0.1  # for validation, and as much again for test
_PARTITION_SHARES = [1 - 2 * HELD_OUT_SHARE, HELD_OUT_SHARE, HELD_OUT_SHARE]


def split_by_user(dataset: Dataset, settings: SplitSettings, method: str) -> Split:
    """`dataset` split under `settings` by `method`: "time", "last", "random" or "given"."""
    data = replace(dataset.interactions(), repeats=settings.repeats)
    table, rng = data.table, np.random.default_rng(settings.split_seed)
    uses_time = data.has_timestamps and method != "random"
    is_chronological = uses_time and (settings.keep_moments or method == "last")

    def assign_partitions(rows: InteractionTable, last_partition: int) -> np.ndarray:
        view = replace(data, table=rows if uses_time else replace(rows, timestamps=None))
        if is_chronological:
            return _partition_timestamp_groups(
                view, rng, last_partition, method == "last", settings
            )
        return _partition_pairs(view, rng, last_partition, settings)

    is_validation_given = False
    if method != "given":
        if table.partitions is not None:  # merges the rows that two of the files hold
            table = replace(table, partitions=None).sort()
        partitions = assign_partitions(table, TEST)
    else:
        assert table.partitions is not None
        partitions, is_validation_given = table.partitions.copy(), VALID in table.partitions
        if not is_validation_given:
            is_train = partitions == TRAIN
            partitions[is_train] = assign_partitions(table.select_rows(is_train), VALID)
    are_impressions_timed = (
        uses_time
        and not np.isnan(np.asarray(table.timestamps)[table.event_types == IMPRESSION]).any()
    )
    table = replace(table, partitions=partitions.astype(np.uint8))
    return replace(
        Split.from_table(dataset, table, method, settings),
        is_chronological=is_chronological,
        has_past_impressions=are_impressions_timed or is_validation_given,
    )


def hold_out_clicks(
    clicks: sparse.csr_array, share: float, rng: np.random.Generator
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The remaining and the held-out `clicks`. `rng` draws `share` of each user's, never all."""
    users, items = get_row_indices(clicks), clicks.indices
    ranks = _rank_from_last(users, None, rng)
    is_held_out = ranks < _draw_held_out_counts(np.diff(clicks.indptr), share, rng)[users]
    return (
        make_binary_matrix(users[~is_held_out], items[~is_held_out], clicks.shape),
        make_binary_matrix(users[is_held_out], items[is_held_out], clicks.shape),
    )


def _partition_pairs(
    data: Interactions, rng: np.random.Generator, last_partition: int, settings: SplitSettings
) -> np.ndarray:
    """Holds out clicked pairs: the latest by their first click or, without timestamps, any."""
    table, is_click, timestamps = data.table, data.table.is_click, data.table.timestamps
    _, first_rows, pair_indices = np.unique(
        encode_rows(table.users, table.items), return_index=True, return_inverse=True
    )
    first_clicks = np.full(len(first_rows), np.inf)
    click_times = 0.0 if timestamps is None else timestamps[is_click]
    np.minimum.at(first_clicks, pair_indices[is_click], click_times)
    is_clicked = np.isfinite(first_clicks)
    users, times = table.users[first_rows[is_clicked]], first_clicks[is_clicked]
    order_keys = None if timestamps is None else times
    if settings.valid_split == "cluster":
        items = table.items[first_rows[is_clicked]]
        order_keys = compute_anchor_similarities(users, items, data.shape, rng)
    ranks = _rank_from_last(users, order_keys, rng)
    click_partitions = _partition_by_rank(users, ranks, data.n_users, rng, last_partition)

    pair_partitions = np.zeros(len(first_rows), np.int8)
    is_random = timestamps is None and last_partition == TEST
    if is_random and settings.split_version == 1:
        pair_partitions[:] = rng.choice(3, len(first_rows), p=_PARTITION_SHARES)
    pair_partitions[is_clicked] = click_partitions
    follows_pair = is_click | (settings.split_version == 1)
    partitions = np.zeros(len(table), np.int8)
    if timestamps is not None:
        partitions = _partition_by_time(data, users, times, click_partitions, last_partition)
        follows_pair &= ~(timestamps < first_clicks[pair_indices])
    elif is_random:
        is_impression = table.event_types == IMPRESSION
        partitions[is_impression] = _draw_pair_partitions(table, is_impression, settings.split_seed)
    pair_partitions = pair_partitions[pair_indices]
    # A repeated click is never in an earlier partition than the pair's first.
    click_rows = np.maximum(pair_partitions, partitions)
    return np.where(is_click, click_rows, np.where(follows_pair, pair_partitions, partitions))


def _draw_pair_partitions(table: InteractionTable, rows: np.ndarray, seed: int) -> np.ndarray:
    keys, pair_indices = np.unique(
        encode_rows(table.users[rows], table.items[rows]), return_inverse=True
    )
    return np.random.default_rng([seed, 1]).choice(3, len(keys), p=_PARTITION_SHARES)[pair_indices]


def _partition_timestamp_groups(
    data: Interactions,
    rng: np.random.Generator,
    last_partition: int,
    is_leave_one_out: bool,
    settings: SplitSettings,
) -> np.ndarray:
    """Holds out each user's latest timestamp groups, and never their first."""
    events = data.events
    assert events is not None
    events = events if data.repeats else events.select_rows(events.is_first)
    users, is_start = events.users, find_group_starts(events.users, events.times)
    if is_leave_one_out:
        groups = np.cumsum(is_start)
        later_group_counts = groups[events.starts[users + 1] - 1] - groups
        partitions = np.maximum(last_partition - later_group_counts, TRAIN)
    else:  # a group goes where its middle click would
        later_counts, group_sizes = events.positions
        ranks = later_counts + group_sizes // 2
        partitions = _partition_by_rank(users, ranks, data.n_users, rng, last_partition)
    partitions[events.times == events.times[events.starts[users]]] = TRAIN
    partitions = _partition_by_time(
        data, users[is_start], events.times[is_start], partitions[is_start], last_partition
    )
    if settings.split_version == 1:
        _move_untimed_rows_to_their_clicks(data.table, partitions)
    return partitions


def _move_untimed_rows_to_their_clicks(table: InteractionTable, partitions: np.ndarray) -> None:
    assert table.timestamps is not None
    if (is_untimed := np.isnan(table.timestamps)).any():
        pair_keys = encode_rows(table.users, table.items)
        for partition in (TEST, VALID):
            held_out_keys = pair_keys[table.is_click & (partitions == partition)]
            partitions[is_untimed & np.isin(pair_keys, held_out_keys)] = partition


def _draw_held_out_counts(
    click_counts: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    """Rounds at random, since rounding down would hold out nothing of a sparse log."""
    counts = np.floor(click_counts * share + rng.random(len(click_counts)))
    return np.minimum(counts, np.maximum(click_counts - 1, 0))


def _rank_from_last(
    users: np.ndarray, times: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """0 for each user's latest entry. Ties break at random, since item ids track popularity."""
    shuffled = rng.permutation(len(users))
    keys = (users[shuffled],) if times is None else (times[shuffled], users[shuffled])
    order = shuffled[np.lexsort(keys)]
    ranks = np.empty(len(users), np.int64)
    ranks[order] = np.cumsum(np.bincount(users))[users[order]] - 1 - np.arange(len(users))
    return ranks


def _partition_by_rank(
    users: np.ndarray,
    ranks: np.ndarray,
    user_count: int,
    rng: np.random.Generator,
    last_partition: int,
) -> np.ndarray:
    click_counts = np.bincount(users, minlength=user_count)
    held_out_counts = _draw_held_out_counts(click_counts, HELD_OUT_SHARE * last_partition, rng)
    partitions = (ranks < held_out_counts[users]).astype(np.int8)
    if last_partition == TEST:
        partitions += ranks < np.floor(held_out_counts / 2 + rng.random(user_count))[users]
    return partitions


def _partition_by_time(
    data: Interactions,
    users: np.ndarray,
    times: np.ndarray,
    partitions: np.ndarray,
    last_partition: int,
) -> np.ndarray:
    """Each row's partition, where a user's partition ends with the last given click in it."""
    row_partitions = np.zeros(len(data.table), np.int8)
    for partition in range(last_partition):
        end_times = np.full(data.n_users, -np.inf)
        np.maximum.at(end_times, users[partitions <= partition], times[partitions <= partition])
        row_partitions += data.table.timestamps > end_times[data.table.users]
    return row_partitions
