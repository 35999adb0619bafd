"""Builds the regions of users from their training clicks."""

from typing import Protocol

import numpy as np

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import get_row_indices
from ns4ar_tf.data.splitters.by_user import hold_out_clicks
from ns4ar_tf.errors import InputError
from ns4ar_tf.regions import cache, partition, selection
from ns4ar_tf.regions.queues import SparseEngine
from ns4ar_tf.regions.regions import Regions
from ns4ar_tf.regions.settings import QueueSettings, RegionSettings
from ns4ar_tf.regions.similarity import limit_neighbours
from ns4ar_tf.utils.parallel import map_slices, split_into_slices

_HOLDOUT_FRACTION = 0.1
_MAX_HOLDOUT_USERS = 8192  # yields thousands of held-out clicks, enough for selection
_USER_BATCH_SIZE = 64
_MAX_FULL_QUEUE_ENTRIES = 2 * 10**9
# Keys in the cache files.
_HOLDOUT_ARRAY_NAMES = ("hidden_ranks", "hidden_lengths", "probed_lengths")

type Arrays = dict[str, np.ndarray]


class QueueEngine(Protocol):
    """Computes queues of at most `width` items. See `SparseEngine.compute_queues`."""

    width: int

    def compute_queues(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...


def make_queue_engine(data: Interactions, settings: QueueSettings) -> QueueEngine:
    """Create the engine that `settings.region_engine` names.

    Args:
        data: The training interactions.
        settings: The similarity and queue settings.
    """
    if settings.region_engine == "sparse":
        return SparseEngine(data, settings)
    from ns4ar_tf.regions.reference import NetworkXEngine

    return NetworkXEngine(data, settings)


def build_regions(
    data: Interactions,
    settings: RegionSettings,
    cache_dir: str | None = None,
    users: range | None = None,
) -> Regions:
    """Build the regions of `users`, or load them from the cache.

    Args:
        data: The training interactions.
        settings: The similarity, queue and region settings.
        cache_dir: The cache directory. None is the platform's user cache directory.
        users: The user indices. None is all users.
    """
    users = range(data.n_users) if users is None else users
    shape = (len(users), settings.get_queue_width(data.n_items))
    if settings.queue_size == "all" and shape[0] * shape[1] > _MAX_FULL_QUEUE_ENTRIES:
        raise InputError(
            f"--queue_size=all would store {shape[0]:,} × {shape[1]:,} items, over the limit of "
            f"{_MAX_FULL_QUEUE_ENTRIES:,}. Give a number, such as --queue_size=2000."
        )
    key = settings.model_dump(include=set(QueueSettings.model_fields))
    key |= {"data": data.fingerprint, "users": [users.start, users.stop]}
    key["neighbours"] = limit_neighbours(settings.neighbours, data.n_items)
    key["probed"] = settings.selection != "none"
    # Only affinity weights depend on `regions`; otherwise all its values share one cache entry.
    key["weighted_regions"] = settings.regions if settings.region_weight == "affinity" else None

    def write_table(append_rows: cache.RowWriter) -> Arrays:
        holdout_arrays = _rank_held_out_clicks(data, settings)
        return holdout_arrays | _write_queues(append_rows, np.array(users), data, settings)

    dtype = np.uint16 if data.n_items <= 2**16 else np.int32
    queues, arrays = cache.load_or_build(cache_dir, key, shape, dtype, write_table)
    return _assemble_regions(queues, arrays, settings, data.n_items, users.start)


def build_user_regions(data: Interactions, settings: RegionSettings, user: int) -> Regions:
    """Build the regions of one user, as `build_regions` would, without the cache.

    Args:
        data: The training interactions.
        settings: The similarity, queue and region settings.
        user: The user index.
    """
    queue_batches: list[np.ndarray] = []
    arrays = _write_queues(queue_batches.append, np.array([user]), data, settings)
    arrays |= _rank_held_out_clicks(data, settings)
    return _assemble_regions(queue_batches[0], arrays, settings, data.n_items, user)


def _write_queues(
    append_rows: cache.RowWriter, users: np.ndarray, data: Interactions, settings: RegionSettings
) -> Arrays:
    """Pass the queues of `users` to `append_rows`; return their lengths and affinity weights."""
    engine = make_queue_engine(data, settings)
    lengths = np.empty(len(users), np.int32)
    uses_affinity_weights = settings.region_weight == "affinity"
    weights = np.empty((len(users), settings.regions * uses_affinity_weights), np.float32)

    def compute_batch(batch: slice) -> np.ndarray:
        items, affinities, lengths[batch] = engine.compute_queues(users[batch])
        if uses_affinity_weights:
            weights[batch] = partition.compute_affinity_weights(
                affinities, lengths[batch], settings.regions
            )
        return items

    batches = split_into_slices(len(users), _USER_BATCH_SIZE)
    for batch_queues in map_slices(compute_batch, batches, "Queues"):
        append_rows(batch_queues)
    return {"lengths": lengths, "affinity_weights": weights}


def _rank_held_out_clicks(data: Interactions, settings: RegionSettings) -> Arrays:
    """Hold out some training clicks, and find their ranks in queues built without them."""
    if settings.selection == "none":
        return dict.fromkeys(_HOLDOUT_ARRAY_NAMES, np.empty(0, np.int32))
    rng = np.random.default_rng(0)  # regions must not depend on the training seed
    remaining_clicks, held_out_clicks = hold_out_clicks(data.clicks, _HOLDOUT_FRACTION, rng)
    users = rng.permutation(np.flatnonzero(np.diff(held_out_clicks.indptr)))[:_MAX_HOLDOUT_USERS]
    users.sort()
    engine = make_queue_engine(Interactions.from_matrices(remaining_clicks, data.shown), settings)

    def rank_batch(batch: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        items, _, lengths = engine.compute_queues(users[batch])
        batch_clicks = held_out_clicks[users[batch]]
        rows = get_row_indices(batch_clicks)
        click_indices, ranks = np.nonzero(items[rows] == batch_clicks.indices[:, None])
        in_queue = ranks < lengths[rows[click_indices]]
        return ranks[in_queue], lengths[rows[click_indices[in_queue]]], lengths

    batches = split_into_slices(len(users), _USER_BATCH_SIZE)
    batch_results = list(map_slices(rank_batch, batches, "Subset selection"))
    return {
        name: np.concatenate([np.empty(0, np.int32), *(batch[index] for batch in batch_results)])
        for index, name in enumerate(_HOLDOUT_ARRAY_NAMES)
    }


def _assemble_regions(
    queues: np.ndarray, arrays: Arrays, settings: RegionSettings, n_items: int, first_user: int
) -> Regions:
    """Run subset selection, and derive the bounds, weights and core sets of `queues`."""
    n_regions = settings.regions
    held_out_regions = partition.get_region_indices(
        arrays["hidden_ranks"], arrays["hidden_lengths"], n_regions
    )
    click_counts = np.bincount(held_out_regions, minlength=n_regions)
    queue_lengths, user_counts = np.unique(arrays["probed_lengths"], return_counts=True)
    pair_counts = user_counts @ np.diff(partition.compute_bounds(queue_lengths, n_regions))
    if settings.selection == "none":
        selected = np.zeros(n_regions, bool)
    elif settings.selection == "backward":
        selected = selection.select_by_backward_elimination(
            click_counts, pair_counts, settings.richness
        )
    else:
        selected = selection.select_forward_stagewise(click_counts, pair_counts, settings.richness)

    is_core = selected if settings.selection == "selected_as_core" else ~selected
    core_size = max(1, round(settings.core_fraction * n_items))
    if settings.only_regions:
        is_core, core_size = np.isin(np.arange(1, n_regions + 1), settings.only_regions), n_items

    if settings.region_weight == "affinity":
        lengths, profiles = arrays["lengths"], np.arange(len(queues))
        weights = arrays["affinity_weights"]
    else:
        lengths, profiles = np.unique(arrays["lengths"], return_inverse=True)
        weights = partition.compute_rank_weights(lengths, settings)
        weights *= settings.region_weight == "rank"
    bounds = partition.compute_bounds(lengths, n_regions)
    cumulative_core_sizes = np.minimum(np.cumsum(np.diff(bounds) * is_core, axis=1), core_size)
    return Regions(
        queues=queues,
        profiles=profiles,
        bounds=bounds,
        weights=weights,
        core_sizes=np.diff(cumulative_core_sizes, prepend=0).astype(np.int32),
        selected=selected,
        held_out_click_rates=click_counts / np.maximum(pair_counts, 1),
        n_items=n_items,
        first_user=first_user,
    )
