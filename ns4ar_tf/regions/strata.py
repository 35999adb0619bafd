"""Stratified sampling of negatives from each user's queue, with unbiased importance weights."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numba import uint32

from ns4ar_tf.regions.partition import compute_middle_ranks
from ns4ar_tf.regions.regions import Regions
from ns4ar_tf.utils.kernels import compile_kernel

_RANK_OFFSET = 50  # the sampling density is ∝ 1 / (rank + offset), similar to the click rate


@dataclass(frozen=True, eq=False)
class Strata:
    """The allocation of each user's `count` draws to the regions."""

    regions: Regions
    count: int
    queue_rates: np.ndarray  # [profiles, n] the expected number of draws of each item of a region

    @classmethod
    def from_regions(cls, regions: Regions, count: int, core_share: float) -> Strata:
        """Allocate the draws with a density that decreases with the rank.

        Args:
            regions: The users' regions.
            count: The number of draws per user.
            core_share: The fraction of the draws reserved for the regions of the core set.
        """
        sizes, damping = np.diff(regions.bounds), regions.negative_weights
        rank_density = _normalize_density(
            damping / (compute_middle_ranks(regions.bounds) + _RANK_OFFSET), sizes
        )
        core_density = _normalize_density(damping * (regions.core_sizes > 0), sizes)
        share = core_share * core_density.any(axis=1, keepdims=True)
        return cls(regions, count, count * ((1 - share) * rank_density + share * core_density))

    def draw(self, users: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw [U, count] items, one per quantile of the density; -1 for an empty queue.

        Args:
            users: [U] user indices.
            rng: The random number generator.
        """
        offsets = rng.random((len(users), self.count))
        return _draw_stratified(
            self.regions.get_rows(users), offsets, *self.regions.tables, self.queue_rates
        )

    def reweight(
        self,
        users: np.ndarray,
        shared_items: np.ndarray,
        per_user_items: np.ndarray,
        weights: np.ndarray,
        pool_rates: np.ndarray,
    ) -> None:
        """Correct importance weights in place for the region weights and the draws from the queue.

        An item in the queue is multiplied by 1 − w², and by pool rate / (pool rate + queue rate),
        because both distributions can draw it.

        Args:
            users: [U] distinct user indices.
            shared_items: [P] negatives that all users share.
            per_user_items: [U, K] additional negatives of each user.
            weights: [U, P + K] importance weights as if every negative was drawn at `pool_rates`.
            pool_rates: [items] the expected number of draws of each item, excluding the queue.
        """
        regions = self.regions
        tables = (*regions.tables, regions.negative_weights, self.queue_rates)
        rows = regions.get_rows(users)
        _reweight(rows, shared_items, per_user_items, weights, pool_rates, *tables)


def _normalize_density(density: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Scale `density` [profiles, n] to sum to 1 over the items of each non-empty queue."""
    total = (density.astype(np.float64) * sizes).sum(axis=1, keepdims=True)
    return density / np.where(total > 0, total, np.inf)


@compile_kernel
def _draw_stratified(
    users: np.ndarray,
    offsets: np.ndarray,
    queues: np.ndarray,
    profiles: np.ndarray,
    bounds: np.ndarray,
    queue_rates: np.ndarray,
) -> np.ndarray:
    drawn = np.full(offsets.shape, -1, np.int32)
    for example, user in enumerate(users):
        region_bounds, rates = bounds[profiles[user]], queue_rates[profiles[user]]
        slot, cumulative_start = 0, 0.0
        for region, rate in enumerate(rates):
            start, stop = region_bounds[region], region_bounds[region + 1]
            cumulative_stop = cumulative_start + rate * (stop - start)
            while slot < offsets.shape[1] and slot + offsets[example, slot] < cumulative_stop:
                rank = start + int((slot + offsets[example, slot] - cumulative_start) / rate)
                drawn[example, slot] = queues[user, min(rank, stop - 1)]
                slot += 1
            cumulative_start = cumulative_stop
    return drawn


@partial(compile_kernel, error_model="numpy")
def _reweight(
    users: np.ndarray,
    shared_items: np.ndarray,
    per_user_items: np.ndarray,
    weights: np.ndarray,
    pool_rates: np.ndarray,
    queues: np.ndarray,
    profiles: np.ndarray,
    bounds: np.ndarray,
    negative_weights: np.ndarray,
    queue_rates: np.ndarray,
) -> None:
    n, one = queue_rates.shape[1], np.float32(1)
    # An entry is `offset` + the item's region. Lower values are stale.
    region_by_item = np.full(len(pool_rates), -1, np.int64)
    # Index 0 is the distant region: a table lookup avoids an unpredictable branch.
    damping, rates = np.ones(n + 1, np.float32), np.zeros(n + 1, np.float32)
    items = np.empty(weights.shape[1], np.int32)
    items[: len(shared_items)] = shared_items
    inverse_pool_rates = (1 / pool_rates).astype(np.float32)
    for example, user in enumerate(users):
        profile, offset, queue = profiles[user], example * n, queues[user]
        for region in range(n):
            damping[region + 1] = negative_weights[profile, region]
            rates[region + 1] = queue_rates[profile, region]
            for rank in range(bounds[profile, region], bounds[profile, region + 1]):
                region_by_item[uint32(queue[uint32(rank)])] = offset + region
        items[len(shared_items) :] = per_user_items[example]
        row = weights[example]
        for slot in range(len(row)):
            item = uint32(items[slot])
            index = uint32(max(region_by_item[item] - offset + 1, 0))
            row[slot] *= damping[index] / (one + rates[index] * inverse_pool_rates[item])
