"""Checks the ids and timestamps of a file against each other and against those of a run."""

import time
from collections.abc import Collection, Set

import numpy as np

from ns4ar_tf.data.schema import get_time_unit
from ns4ar_tf.errors import InputError

DAY_SECONDS = 86_400
# A gap in the log is accepted if the rows after it number at least this share of those expected
# within it at the mean rate: one day of rows confirms a gap of 200 days.
MIN_ROW_SHARE_AFTER_GAP = 1 / 200
MAX_OUTLIER_SHARE, MAX_OUTLIER_SHARE_IN_UPDATE = 0.1, 0.5
MAX_UNCHECKED_UPDATE_GAP = 180 * DAY_SECONDS
MIN_IDS_FOR_OVERLAP_CHECK = 20

type TimeRange = tuple[float, float]


def check_leading_zeros(
    source: str, ids: Set[str], reference: str, reference_ids: Set[str], width: int | None = None
) -> None:
    """Refuses an id that is missing from `reference_ids` only because of its leading zeros.

    Args:
        source: The name of what holds `ids`, for the message.
        ids: The ids to check.
        reference: The name of what holds `reference_ids`.
        reference_ids: If they hold both 7 and 007, zeros are significant and nothing is refused.
        width: The number of digits to which all of `reference_ids` are padded, if they are.
    """
    if not (unknown_ids := sorted(filter(str.isdecimal, ids - reference_ids))):
        return
    zero_led_ids = [text for text in reference_ids if text[:1] == "0" and text.isdecimal()]
    padded_ids = {text.lstrip("0"): text for text in zero_led_ids}
    if len(padded_ids) < len(zero_led_ids) or not reference_ids.isdisjoint(padded_ids):
        return
    for text in unknown_ids:
        number = text.lstrip("0")
        default = number if number in reference_ids else text.zfill(width or 0)
        if (expected := padded_ids.get(number, default)) != text:
            raise InputError(
                f"{source} has the id {text!r} where {reference} has {expected!r}: leading zeros "
                "were lost, as happens in a spreadsheet. Export the ids as text."
            )


def check_swapped_columns(
    source: str, users: Set[str], items: Set[str], known_users: Set[str], known_items: Set[str]
) -> None:
    """Refuses `source` if its `users` are the `known_items`, and its `items` the `known_users`."""
    if not (users and items):
        return
    direct = len(users & known_users) / len(users), len(items & known_items) / len(items)
    swapped = min(len(users & known_items) / len(users), len(items & known_users) / len(items))
    # Users and items may both be numbered from 1, and then only many ids are evidence.
    has_many_ids = min(len(users), len(items)) >= MIN_IDS_FOR_OVERLAP_CHECK
    if swapped > 0.5 and (max(direct) < 0.1 or (has_many_ids and swapped > min(direct) + 0.3)):
        raise InputError(
            f"{source} has the run's items in its user column, and the run's users in its item "
            "column. Name the columns with --user_column and --item_column."
        )


def find_outlier_cutoff(timestamps: np.ndarray, time_range: TimeRange | None = None) -> float:
    """The first timestamp of a small group of rows that follows a long gap, or infinity.

    Args:
        timestamps: Those of a whole log. Ordinals have no outliers.
        time_range: The first and last timestamp of the run, if the log is a later file.
    """
    max_share = MAX_OUTLIER_SHARE if time_range is None else MAX_OUTLIER_SHARE_IN_UPDATE
    sample = np.sort(timestamps[:: len(timestamps) // 100_000 + 1])
    if get_time_unit(sample) != "unix_seconds":
        return np.inf
    inliers = sample[len(sample) // 20 : len(sample) - int(max_share * len(sample))]
    start, end = time_range or (inliers[0], inliers[-1])
    max_inlier_gap = np.diff(inliers).max(initial=0)
    min_gap = max(3 * max_inlier_gap, np.clip((end - start) / 8, DAY_SECONDS, 7 * DAY_SECONDS))
    rows_per_second = len(timestamps) * len(inliers) / len(sample)
    rows_per_second /= max(inliers[-1] - inliers[0], DAY_SECONDS)
    last_inlier = max(inliers[-1], end)
    tail = np.sort(timestamps[timestamps > last_inlier])
    gaps, rows_after = np.diff(tail, prepend=last_inlier), np.arange(len(tail), 0, -1)
    is_outlier = (gaps > min_gap) & (rows_after < MIN_ROW_SHARE_AFTER_GAP * rows_per_second * gaps)
    return float(tail[is_outlier].min(initial=np.inf))


def check_update_gap(
    source: str, timestamps: np.ndarray, time_range: TimeRange, known_users: Collection[str]
) -> None:
    """Refuses rows that follow a very long gap, if they are few or lie in the future.

    Args:
        source: The name of the later file, for the message.
        timestamps: Its Unix timestamps, after `find_outlier_cutoff` was applied.
        time_range: The first and last timestamp of the run.
        known_users: The run's users, whose count is a lower bound on its rows.
    """
    start, end = time_range
    tail = np.sort(timestamps[timestamps > end])
    gaps, rows_after = np.diff(tail, prepend=end), np.arange(len(tail), 0, -1)
    rows_per_second = len(known_users) / max(end - start, DAY_SECONDS)
    are_few = rows_after < MIN_ROW_SHARE_AFTER_GAP * rows_per_second * gaps
    is_refused = (gaps > MAX_UNCHECKED_UPDATE_GAP) & (are_few | (tail > time.time() + DAY_SECONDS))
    if is_refused.any():
        index = is_refused.argmax()
        raise InputError(
            f"{source} has {rows_after[index]:,} rows from {format_date(tail[index])} on, but the "
            f"run's events end on {format_date(end)}. Correct their times, or train a new run."
        )


def format_date(timestamp: float) -> str:
    """The UTC date of the Unix `timestamp`."""
    return str(np.datetime64(int(timestamp), "s").astype("datetime64[D]"))
