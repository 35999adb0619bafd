"""Recognises known events in a later file, even if one side has coarser timestamps."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ns4ar_tf.data.schema import get_time_unit
from ns4ar_tf.data.table import InteractionTable
from ns4ar_tf.data.validation import DAY_SECONDS

_MINUTE_SECONDS, _HOUR_SECONDS = 60, 3600


def find_repeated_events(table: InteractionTable, known: InteractionTable) -> np.ndarray:
    """For each row of `table`, whether `known` has that event.

    Two rows are one event if they have the same user, item and event type, and one timestamp is the
    other truncated to a second, minute, hour or day, rounded to a second or minute, or missing.
    """
    candidates = known.select_rows(np.isin(known.users, table.users, kind="table"))
    candidates = candidates.select_rows(np.isin(_encode_pairs(candidates), _encode_pairs(table)))
    is_repeated = table.find_events_in(candidates)
    for coarse_table in _coarsen_timestamps(table, candidates, known):
        is_repeated |= coarse_table.find_events_in(candidates)
    for coarse_candidates in _coarsen_timestamps(candidates, table, table):
        is_repeated |= table.find_events_in(coarse_candidates)
    return is_repeated


def _encode_pairs(table: InteractionTable) -> np.ndarray:
    return table.users.astype(np.int64) << 32 | table.items


def _coarsen_timestamps(
    table: InteractionTable, matches: InteractionTable, log: InteractionTable
) -> Iterator[InteractionTable]:
    """Yields `table` at each time resolution that `matches`, some rows of `log`, may have."""
    if table.timestamps is None or matches.timestamps is None or log.timestamps is None:
        return
    if np.isnan(matches.timestamps).any():
        yield replace(table, timestamps=np.full(len(table), np.nan))
    if get_time_unit(log.timestamps) != "unix_seconds":
        return
    for unit in (1, _MINUTE_SECONDS, _HOUR_SECONDS, DAY_SECONDS):
        remainders = matches.timestamps % unit
        # A run may mix resolutions, but a whole hour is too common among finer ones to tell.
        if unit == _HOUR_SECONDS and ((remainders > 0).any() or (log.timestamps % unit > 0).any()):
            continue
        if (remainders == 0).any():
            for offset in (0, unit / 2) if unit <= _MINUTE_SECONDS else (0,):
                yield replace(table, timestamps=(table.timestamps + offset) // unit * unit)
