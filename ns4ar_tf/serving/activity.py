"""Predicts how the next clicks of a log divide among its users."""

import math
from itertools import product

import numpy as np

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.table import CLICK
from ns4ar_tf.signals.time_scales import Timeline

_UNIFORM_WEIGHTS = (0.1, 0.3, 0.03, 0.6)  # of equal shares in the mixture; the first is the default


def compute_log_activity(data: Interactions, sample: Interactions) -> np.ndarray:
    """[users]: the logarithm of each user's expected share of the clicks that follow `data`.

    A share mixes the user's decayed click count with an equal share. The mean life and the mixture
    are those under which the earlier clicks of `sample` best predict who made its latest tenth.
    Without dates, no click decays.
    """
    timeline = Timeline(sample)
    if not sample.has_timestamps or (now := timeline.reference_time) is None:
        return _compute_log_shares(_count_clicks(data), _UNIFORM_WEIGHTS[0])
    cutoff = now - timeline.recent_span
    earlier_counts = _count_clicks(sample, max_time=cutoff)
    is_known = earlier_counts > 0
    later_counts = (_count_clicks(sample) - earlier_counts)[is_known]
    counts = {
        mean_life: _count_clicks(sample, cutoff, mean_life, max_time=cutoff)[is_known]
        for mean_life in timeline.mean_lives
    }
    mean_life, uniform_weight = max(
        product(counts, _UNIFORM_WEIGHTS),
        key=lambda pair: later_counts @ _compute_log_shares(counts[pair[0]], pair[1]),
    )
    return _compute_log_shares(_count_clicks(data, now, mean_life), uniform_weight)


def _count_clicks(
    data: Interactions, now: float = 0, mean_life: float = math.inf, max_time: float = math.inf
) -> np.ndarray:
    """[users]: their clicks up to `max_time`, each decayed by `mean_life` and its age at `now`."""
    counts, table = np.zeros(data.n_users), data.table
    for rows in table.split_by_users():
        is_counted = data.row_mask[rows] & (table.event_types[rows] == CLICK)
        users = table.users[rows][is_counted]
        times = (
            np.zeros(len(users)) if table.timestamps is None else table.timestamps[rows][is_counted]
        )
        weights = np.exp(np.minimum(times - now, 0) / mean_life) * (times <= max_time)
        counts += np.bincount(users, weights, data.n_users)
    return counts


def _compute_log_shares(counts: np.ndarray, uniform_weight: float) -> np.ndarray:
    shares = (1 - uniform_weight) * counts / (counts.sum() or 1)
    return np.log(shares + uniform_weight / max(len(counts), 1)).astype(np.float32)
