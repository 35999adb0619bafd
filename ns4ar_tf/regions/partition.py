"""Partitions queues into regions of equal size, and computes the region weights w."""

import numpy as np

from ns4ar_tf.regions.settings import RegionSettings

_MAX_WEIGHT = 0.999  # w stays below 1, so that every unclicked item can be a negative


def get_region_indices(ranks: np.ndarray, lengths: np.ndarray, n_regions: int) -> np.ndarray:
    """Return the zero-based region of each rank.

    Args:
        ranks: Zero-based ranks in a queue. -1 maps to `n_regions`, the distant region.
        lengths: Queue lengths, broadcastable to `ranks`.
        n_regions: The number of regions per queue.
    """
    regions = ranks.astype(np.int64) * n_regions // np.maximum(lengths, 1)
    return np.where(ranks < 0, n_regions, regions)


def compute_bounds(lengths: np.ndarray, n_regions: int) -> np.ndarray:
    """Return [B, n_regions + 1] ranks: region r spans `bounds[r]:bounds[r + 1]`.

    Args:
        lengths: [B] queue lengths.
        n_regions: The number of regions per queue.
    """
    numerators = np.arange(n_regions + 1) * lengths[:, None].astype(np.int64)
    return (-(-numerators // n_regions)).astype(np.int32)  # ceiling division


def compute_middle_ranks(bounds: np.ndarray) -> np.ndarray:
    """Return the one-based middle rank [B, n_regions] of each region.

    Args:
        bounds: The result of `compute_bounds`.
    """
    return (bounds[:, :-1] + 1 + bounds[:, 1:]) / 2


def compute_affinity_weights(
    affinities: np.ndarray, lengths: np.ndarray, n_regions: int
) -> np.ndarray:
    """Return the paper's w [B, n_regions]: a region's mean affinity over the user's maximum.

    Args:
        affinities: [B, width] affinities in queue order.
        lengths: [B] queue lengths.
        n_regions: The number of regions per queue.
    """
    bounds = compute_bounds(lengths, n_regions)
    cumulative_sums = np.pad(np.cumsum(affinities, axis=1, dtype=np.float64), ((0, 0), (1, 0)))
    sums = np.diff(np.take_along_axis(cumulative_sums, bounds, axis=1))
    means = sums / np.maximum(np.diff(bounds), 1)
    max_affinities = affinities.max(axis=1, keepdims=True)
    weights = means / np.where(max_affinities > 0, max_affinities, 1)
    return np.minimum(weights, _MAX_WEIGHT).astype(np.float32)


def compute_rank_weights(lengths: np.ndarray, settings: RegionSettings) -> np.ndarray:
    """Return w [B, n_regions] with 1 − w² = r / (r + h), where r is the middle rank.

    Args:
        lengths: [B] queue lengths.
        settings: Gives `regions` and h = `half_rank`.
    """
    middle_ranks = compute_middle_ranks(compute_bounds(lengths, settings.regions))
    return np.sqrt(settings.half_rank / (middle_ranks + settings.half_rank)).astype(np.float32)
