"""The splitter that divides all users' events at the same two dates."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.events import are_unix_timestamps
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import get_row_indices, make_binary_matrix, subtract_pairs
from ns4ar_tf.data.splitters.by_user import HELD_OUT_SHARE
from ns4ar_tf.data.splitters.settings import SplitSettings
from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.data.table import TEST, TRAIN, UNUSED, VALID
from ns4ar_tf.errors import InputError

# In window lengths before the end of training. They overlap, and start at different times of day.
_WINDOW_OFFSETS = (2.1, 1.4, 0.7, 0)


def split_by_date(dataset: Dataset, settings: SplitSettings, catalogue_items: np.ndarray) -> Split:
    """A user is scored in a partition if they clicked before it.

    Args:
        dataset: The rows, with timestamps.
        settings: Where to split.
        catalogue_items: The indices of the items that exist from the start.
    """
    table, timestamps = dataset.table, dataset.table.timestamps
    assert timestamps is not None
    if np.isnan(timestamps).any():
        raise InputError("A split at a date needs times for impressions too. Use --split=time.")
    end_times = _find_end_times(timestamps[table.is_click], settings)
    partitions = np.searchsorted(end_times, timestamps).astype(np.uint8)
    dataset = replace(dataset, table=replace(table, partitions=partitions))
    if not settings.keep_moments:
        return _split_without_new_users(dataset, settings)

    dataset, shapes = _renumber_by_partition(dataset, catalogue_items)
    split = Split.from_table(dataset, dataset.table.sort(), "global_time", settings)
    valid, valid_summary = filter_known_users(split.valid, split.train)
    test, test_summary = filter_known_users(split.test, split.before_test)
    for partition, summary in ((VALID, valid_summary), (TEST, test_summary)):
        start_time = timestamps[partitions >= partition].min(initial=timestamps.max())
        summary["from"] = format_timestamp(start_time)
    return replace(
        split,
        train=split.train.resize(shapes[TRAIN]),
        before_test=split.before_test.resize(shapes[VALID]),
        valid=valid,
        test=test,
        is_chronological=True,
        summary={"valid": valid_summary, "test": test_summary},
    )


def make_earlier_windows(
    data: Interactions, horizon: float | None
) -> Iterator[tuple[Interactions, sparse.csr_array]]:
    """For a few dates within `data`: the events up to it, and known users' clicks after it.

    Args:
        data: The training view of a split at dates.
        horizon: The length of each window. By default it holds as many clicks as validation does.
    """
    table, clicks = data.table.select_rows(data.row_mask), data.events
    assert clicks is not None and table.timestamps is not None
    window_share = HELD_OUT_SHARE / (1 - 2 * HELD_OUT_SHARE)
    for offset in _WINDOW_OFFSETS:
        shares = 1 - window_share * np.array([offset + 1, offset])
        bounds = np.quantile(clicks.times, shares, method="lower")
        if horizon:
            bounds = np.maximum(
                clicks.current_time - horizon * np.array([offset + 1, offset]), clicks.times.min()
            )
        partitions = np.searchsorted(bounds, table.timestamps).astype(np.uint8)
        past = replace(data, table=replace(table, partitions=partitions), max_partition=TRAIN)
        later = table.select_rows(table.is_click & (partitions == VALID))
        targets = make_binary_matrix(later.users, later.items, data.shape)
        yield past, filter_known_users(subtract_pairs(targets, past.excluded_items), past)[0]


def filter_known_users(
    clicks: sparse.csr_array, past: Interactions
) -> tuple[sparse.csr_array, dict[str, Any]]:
    """The `clicks` of users who clicked in the `past`, and the shares of new users and items."""
    users, items = get_row_indices(clicks), clicks.indices
    is_new = {"new_users": past.activity[users] == 0, "new_items": past.popularity[items] == 0}
    is_known = ~is_new["new_users"]
    shares = {name: float(mask.sum() / max(clicks.nnz, 1)) for name, mask in is_new.items()}
    return make_binary_matrix(users[is_known], items[is_known], clicks.shape), shares


def format_timestamp(timestamp: float) -> str:
    """`timestamp` as a date, or as a number if it is a position."""
    if not are_unix_timestamps(np.array([timestamp])):
        return f"{timestamp:g}"
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M} UTC"


def _find_end_times(click_times: np.ndarray, settings: SplitSettings) -> np.ndarray:
    """The last timestamp of training, of validation and, if it ends before the log, of the test."""
    test_start = _parse_test_start(click_times, settings)
    if horizon := settings.horizon_seconds:
        return _find_horizon_end_times(click_times, test_start, horizon, settings)
    shares = np.array([1 - 2 * HELD_OUT_SHARE, 1 - HELD_OUT_SHARE])
    if test_start is None:
        train_end, valid_end = np.quantile(click_times, shares, method="inverted_cdf")
    else:
        earlier_times = click_times[click_times < test_start]
        train_end = np.quantile(earlier_times, shares[0] / shares[1], method="inverted_cdf")
        valid_end = np.nextafter(test_start, -np.inf)
    if not settings.keep_moments:
        return np.array([train_end, valid_end])

    def find_latest_before(limit: float) -> float:
        return click_times.max(where=click_times < limit, initial=click_times.min())

    # One timestamp may hold so many clicks that a partition would be empty.
    valid_end = valid_end if valid_end < click_times.max() else find_latest_before(valid_end)
    last_valid_click = find_latest_before(np.nextafter(valid_end, np.inf))
    return np.array([min(train_end, find_latest_before(last_valid_click)), valid_end])


def _find_horizon_end_times(
    click_times: np.ndarray, test_start: float | None, horizon: float, settings: SplitSettings
) -> np.ndarray:
    if not are_unix_timestamps(click_times):
        raise InputError("--horizon needs dates, and this log's times are positions.")
    if test_start is None:
        end_times = click_times.max() - horizon * np.array([2, 1])
    else:
        end_times = np.nextafter(test_start + horizon * np.array([-1, 0, 1]), -np.inf)
    if end_times[TRAIN] < click_times.min():
        raise InputError(
            f"--horizon={settings.horizon} leaves nothing to train on: validation and test each "
            f"take that long, and {_describe_time_range(click_times)}. Shorten it."
        )
    return end_times


def _parse_test_start(click_times: np.ndarray, settings: SplitSettings) -> float | None:
    if not settings.test_from:
        return None
    from ns4ar_tf.data.readers.times import parse_time

    test_start = parse_time(settings.test_from)
    if not click_times.min() < test_start <= click_times.max():
        raise InputError(
            f"--test_from={settings.test_from} should lie within the log, and "
            f"{_describe_time_range(click_times)}."
        )
    return test_start


def _describe_time_range(timestamps: np.ndarray) -> str:
    start, end = map(format_timestamp, (timestamps.min(), timestamps.max()))
    return f"the log runs from {start} to {end}"


def _split_without_new_users(dataset: Dataset, settings: SplitSettings) -> Split:
    table = dataset.table
    assert table.partitions is not None
    is_trained = np.zeros(dataset.shape[0], bool)
    is_trained[table.users[table.is_click & (table.partitions == TRAIN)]] = True
    is_unused = ~is_trained[table.users] & (table.partitions != TRAIN)
    unused_clicks = table.select_rows(is_unused & table.is_click)
    unused_count = make_binary_matrix(unused_clicks.users, unused_clicks.items, dataset.shape).nnz
    table = replace(table, partitions=np.where(is_unused, UNUSED, table.partitions))
    split = Split.from_table(dataset, table.sort(), "global_time", settings)
    return replace(split, removed={"held-out clicks of new users": unused_count})


def _renumber_by_partition(
    dataset: Dataset, catalogue_items: np.ndarray
) -> tuple[Dataset, list[tuple[int, int]]]:
    """The ids in order of their first partition, and the shapes after training and validation.

    A model must not know that an item will exist: it would learn it as a negative.
    """
    table = dataset.table
    user_partitions, item_partitions = (np.full(count, TEST, np.int8) for count in dataset.shape)
    for partition in (VALID, TRAIN):
        rows = table.partitions == partition
        user_partitions[table.users[rows]] = item_partitions[table.items[rows]] = partition
    item_partitions[catalogue_items] = TRAIN
    user_order = np.argsort(user_partitions, kind="stable")
    item_order = np.argsort(item_partitions, kind="stable")
    users = np.argsort(user_order).astype(np.int32)[table.users]
    items = np.argsort(item_order).astype(np.int32)[table.items]
    renumbered = replace(
        dataset,
        user_ids=dataset.user_ids[user_order],
        item_ids=dataset.item_ids[item_order],
        table=replace(table, users=users, items=items),
    )
    return renumbered, [
        (int((user_partitions <= last).sum()), int((item_partitions <= last).sum()))
        for last in (TRAIN, VALID)
    ]
