"""Chooses the splitter that the settings name or the data allows, and checks its result."""

from dataclasses import replace

import numpy as np

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.events import are_unix_timestamps
from ns4ar_tf.data.ids import are_canonical_integers, build_vocabulary, resolve_ids
from ns4ar_tf.data.kcore import find_k_core, select_ids
from ns4ar_tf.data.splitters.by_date import split_by_date
from ns4ar_tf.data.splitters.by_user import split_by_user
from ns4ar_tf.data.splitters.settings import SplitSettings
from ns4ar_tf.data.splitters.split import Split
from ns4ar_tf.data.table import IMPRESSION, TRAIN, VALID
from ns4ar_tf.errors import InputError
from ns4ar_tf.utils.progress import logger

# The default is a split at dates if this many known users, or a fifth, click in each partition.
_MIN_RETURNING_USERS = 100
_MAX_NEW_USER_SHARE = 0.9


def split(
    dataset: Dataset, settings: SplitSettings | None = None, catalogue: np.ndarray | None = None
) -> Split:
    """The same rows and settings give the same split, whatever the order of the rows.

    Args:
        dataset: The log.
        settings: How to split it.
        catalogue: Ids of items that exist from the start, whether or not the log has them.
    """
    settings = settings or SplitSettings()
    dataset, removed = filter_dataset(dataset, settings)
    return split_filtered(dataset, settings, catalogue, removed)


def filter_dataset(dataset: Dataset, settings: SplitSettings) -> tuple[Dataset, dict[str, int]]:
    """The rows of `dataset` to split with `settings`, and the removed clicks by reason."""
    if settings.keep_moments and settings.split in ("auto", "given"):
        dataset = _fill_held_out_timestamps(dataset)
    _check_settings(dataset, settings)
    removed = {}
    if settings.min_count:
        clicks = dataset.make_matrix()
        dataset = select_ids(dataset, *find_k_core(clicks, settings.min_count))
        if not dataset.table.is_click.any():
            raise InputError(
                f"--min_count={settings.min_count} leaves no clicks in {dataset.name}. Lower it."
            )
        removed["clicks below min_count"] = clicks.nnz - dataset.make_matrix().nnz
    return dataset, removed


def split_filtered(
    dataset: Dataset, settings: SplitSettings, catalogue: np.ndarray | None, removed: dict[str, int]
) -> Split:
    """`split` with `settings` and `catalogue`, after `filter_dataset` gave `dataset`, `removed`."""
    catalogue_items = np.zeros(0, np.int32)
    if catalogue is not None:
        dataset, catalogue_items = add_catalogue_items(dataset, catalogue)

    if settings.split == "global_time" or settings.test_from or settings.horizon:
        result = split_by_date(dataset, settings, catalogue_items)
    elif settings.split == "auto":
        result = _split_automatically(dataset, settings, catalogue_items)
    else:
        result = split_by_user(dataset, settings, settings.split)
    _check_result(result, settings)
    removed = removed | result.removed
    return replace(result, removed={reason: int(n) for reason, n in removed.items() if n})


def add_catalogue_items(dataset: Dataset, catalogue: np.ndarray) -> tuple[Dataset, np.ndarray]:
    """`dataset` with every id of `catalogue` among its items, and their indices there."""
    catalogue = resolve_ids(catalogue, set(dataset.item_ids))
    item_ids, (new_indices, catalogue_items) = build_vocabulary([dataset.item_ids, catalogue])
    extended = replace(
        dataset,
        item_ids=item_ids,
        table=replace(dataset.table, items=new_indices[dataset.table.items]),
        integer_items=dataset.integer_items and are_canonical_integers(catalogue),
    )
    return extended, catalogue_items


def _fill_held_out_timestamps(dataset: Dataset) -> Dataset:
    """A directory's valid or test file often lists bare pairs. They follow the training clicks."""
    table = dataset.table
    if table.partitions is None or table.timestamps is None or dataset.has_timestamps:
        return dataset
    is_missing = np.isnan(table.timestamps) & table.is_click
    if TRAIN in table.partitions[is_missing]:
        return dataset
    filled = np.where(is_missing, np.nanmax(table.timestamps) + table.partitions, table.timestamps)
    return replace(dataset, table=replace(table, timestamps=filled))


def _check_settings(dataset: Dataset, settings: SplitSettings) -> None:
    method, is_already_split = settings.split, dataset.table.partitions is not None
    if method == "given" and not is_already_split:
        raise InputError(
            f"--split=given needs a directory with a train file; {dataset.name} is not."
        )
    date_flag = "--test_from" if settings.test_from else "--horizon" if settings.horizon else None
    if date_flag and method not in ("auto", "global_time"):
        raise InputError(
            f"{date_flag} splits all users at one date, which --split={method} does not."
        )
    if date_flag and method == "auto" and is_already_split:
        raise InputError(
            f"{dataset.name} is already split. To pool its files and apply {date_flag}, "
            "add --split=global_time."
        )
    if settings.valid_split == "cluster":
        partitions = dataset.table.partitions if method in ("auto", "given") else None
        if partitions is None or VALID in partitions or dataset.has_timestamps:
            raise InputError(
                "--valid_split=cluster needs a split directory without times and without a valid "
                "file, and --split=given."
            )
    if settings.repeats and method == "random":
        raise InputError("--repeats needs a split by time, and not --split=random.")
    needs_timestamps = {
        f"--split={method}": method in ("time", "global_time", "last"),
        date_flag: bool(date_flag),
        "--repeats": settings.repeats,
    }
    for flag, is_given in needs_timestamps.items():
        if is_given and not dataset.has_timestamps:
            raise InputError(
                f"{flag} needs times, and {dataset.name} has none. "
                "Name them with --time_column, or leave the flag out."
            )


def _check_result(result: Split, settings: SplitSettings) -> None:
    if not result.train.clicks.nnz:
        raise InputError(f"{result.name} has no clicks to train on. Check its train file.")
    if not result.valid.nnz:
        date_advice = "lengthen --horizon" if settings.horizon else "try --split=time"
        advice = {
            "given": "Add clicks that are not in its train file to its valid file.",
            "global_time": f"No earlier user clicks in the validation period: {date_advice}.",
        }.get(result.method, "Use a longer log, in which some users click at 10 times or more.")
        raise InputError(f"{result.name} is too sparse to hold out clicks for validation. {advice}")
    has_impressions = IMPRESSION in result.everything.table.event_types
    if result.version == 1 and has_impressions and not result.has_past_impressions:
        logger.warning(
            "This work resumes with its stored split, whose impressions leak the held-out clicks, "
            "so its metrics may be too high. Start a new run in another --out to avoid that."
        )


def _split_automatically(
    dataset: Dataset, settings: SplitSettings, catalogue_items: np.ndarray
) -> Split:
    """By the method that is closest to deployment, of those that the data allows."""
    timestamps = dataset.table.timestamps
    if dataset.table.partitions is not None:
        return split_by_user(dataset, settings, "given")
    if timestamps is None or not dataset.has_timestamps:
        return split_by_user(dataset, settings, "random")
    if not settings.keep_moments:
        return split_by_user(dataset, settings, "time")

    if np.isnan(timestamps).any():
        reason = "its impressions have no times"
    elif not are_unix_timestamps(timestamps):
        reason = "its times are positions and not dates"
    elif _has_enough_returning_users(result := split_by_date(dataset, settings, catalogue_items)):
        return result
    else:
        reason = "too few known users return after a split at a date"
    result = split_by_user(dataset, settings, "time")
    if not ((result.valid.nnz and result.test.nnz) or settings.repeats):
        reason = "too few users click at more than one time"
        result = split_by_user(dataset, settings, "random")
    return replace(result, summary={"reason": reason})


def _has_enough_returning_users(result: Split) -> bool:
    required_count = min(_MIN_RETURNING_USERS, np.count_nonzero(result.train.activity) / 5)
    user_counts = [np.count_nonzero(np.diff(part.indptr)) for part in (result.valid, result.test)]
    new_user_share = max(result.summary[name]["new_users"] for name in ("valid", "test"))
    return bool(min(user_counts) >= required_count and new_user_share <= _MAX_NEW_USER_SHARE)
