"""The positive and negative sets of every user, and Algorithm 4's draws from them."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numba import uint32
from scipy import sparse

from ns4ar_tf.regions.partition import get_region_indices
from ns4ar_tf.utils.kernels import compile_kernel

_MAX_REJECTIONS = 64  # then the last draw is accepted, so sampling terminates


@dataclass(frozen=True, eq=False)
class Regions:
    """The queues of a range of users, each partitioned into n regions.

    Users with equal bounds and weights share a profile, which keeps those tables small.
    """

    queues: np.ndarray  # [users, width] items, nearest first
    profiles: np.ndarray  # [users] the user's row in `bounds`, `weights` and `core_sizes`
    bounds: np.ndarray  # [profiles, n + 1] the first rank of each region, then the queue's length
    weights: np.ndarray  # [profiles, n] w: a region counts w² as positive and 1 − w² as negative
    core_sizes: np.ndarray  # [profiles, n] how many of a region's first items are in the core set
    selected: np.ndarray  # [n] the regions that subset selection found enriched in clicks
    held_out_click_rates: np.ndarray  # [n] held-out clicks per (user, item) pair
    n_items: int
    first_user: int = 0  # the user of row 0: a worker holds only its own users' regions

    @property
    def n_regions(self) -> int:
        return len(self.selected)

    @cached_property
    def negative_weights(self) -> np.ndarray:
        return 1 - self.weights**2

    @cached_property
    def _cumulative_core_weights(self) -> np.ndarray:
        return np.cumsum(self.core_sizes * self.negative_weights, axis=1, dtype=np.float32)

    @cached_property
    def _positive_set(self) -> tuple[np.ndarray, np.ndarray]:
        sizes = np.diff(self.bounds)
        return sizes, np.cumsum(sizes * self.weights**2, axis=1, dtype=np.float32)

    def get_queue(self, user: int) -> np.ndarray:
        """Return the items in the queue of the user with index `user`, nearest first."""
        row = user - self.first_user
        return self.queues[row, : self.bounds[self.profiles[row], -1]]

    def get_rows(self, users: np.ndarray) -> np.ndarray:
        """Convert the user indices `users` to rows of `queues` and `profiles`."""
        return (users - self.first_user).astype(np.int32)

    def _group_by_user(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of `users`, and the permutation that sorts them."""
        rows = self.get_rows(users)
        return rows, np.argsort(rows, kind="stable")

    @property
    def tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The queues, profiles and bounds, as the kernels take them."""
        queues = self.queues.view()
        queues.flags.writeable = False  # as with a memory map, so Numba compiles one signature
        return queues, self.profiles, self.bounds

    def locate(self, users: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the region of each item (`n_regions` if distant), and a mask of the core set.

        Args:
            users: [B] user indices.
            items: [B, M] item indices.
        """
        rows, order = self._group_by_user(users)
        profiles = self.profiles[rows][:, None]
        lengths = self.bounds[profiles, -1]
        items = np.ascontiguousarray(items, np.int32)
        ranks = _find_ranks(rows, order, items, self.tables[0], lengths.ravel(), self.n_items)
        regions = get_region_indices(ranks, lengths, self.n_regions)
        clipped = np.minimum(regions, self.n_regions - 1)
        in_core = ranks - self.bounds[profiles, clipped] < self.core_sizes[profiles, clipped]
        return regions, in_core & (ranks >= 0)

    def draw_negatives(
        self,
        users: np.ndarray,
        count: int,
        core_share: float,
        clicks: sparse.csr_array,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw [B, count] unclicked items with probability ∝ 1 − w².

        Args:
            users: [B] user indices.
            count: The number of draws per user.
            core_share: The fraction of the draws that come from the core set.
            clicks: The users × items matrix of the clicks to exclude.
            rng: The random number generator.
        """
        grouping, tables = self._group_by_user(users), self.tables
        drawn = _draw_from_queues(
            *grouping,
            count,
            core_share,
            *tables,
            self.core_sizes,
            self._cumulative_core_weights,
            rng,
        )
        click_structure = (clicks.indptr[self.first_user :], clicks.indices)
        _draw_by_rejection(
            *grouping, drawn, *tables, self.negative_weights, *click_structure, self.n_items, rng
        )
        return drawn

    def draw_positives(self, users: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw [B, count] weak positives with probability ∝ w²; -1 if a positive set is empty.

        Args:
            users: [B] user indices.
            count: The number of draws per user.
            rng: The random number generator.
        """
        return _draw_from_queues(
            *self._group_by_user(users), count, 1.0, *self.tables, *self._positive_set, rng
        )

    def reweight_pool(
        self, users: np.ndarray, pool: np.ndarray, weights: np.ndarray, core_share: float
    ) -> None:
        """Scale `weights` in place to the distribution of `draw_negatives`, keeping row sums.

        Args:
            users: [B] user indices.
            pool: [P] distinct item indices.
            weights: [B, P] weights of the items of `pool`.
            core_share: The fraction of each row's weight that goes to the core set.
        """
        slot_by_item = np.full(self.n_items, len(pool), np.int32)
        slot_by_item[pool] = np.arange(len(pool))
        tables = (*self.tables, self.core_sizes, self.negative_weights)
        _reweight_pool(self.get_rows(users), slot_by_item, weights, np.float32(core_share), *tables)


# The kernels iterate over a batch grouped by user (`order`), so each queue is read once.


@compile_kernel
def _find_ranks(
    users: np.ndarray,
    order: np.ndarray,
    items: np.ndarray,
    queues: np.ndarray,
    lengths: np.ndarray,
    n_items: int,
) -> np.ndarray:
    ranks = np.empty(items.shape, np.int32)
    rank_by_item = np.zeros(n_items, np.int32)  # never reset: entries are checked against `queue`
    previous_user = -1
    for example in order:
        queue = queues[users[example], : lengths[example]]
        if users[example] != previous_user:
            previous_user = users[example]
            for rank, item in enumerate(queue):
                rank_by_item[uint32(item)] = rank
        for slot, item in enumerate(items[example]):
            rank = rank_by_item[item]
            ranks[example, slot] = rank if rank < len(queue) and queue[rank] == item else -1
    return ranks


@compile_kernel
def _draw_from_queues(
    users: np.ndarray,
    order: np.ndarray,
    count: int,
    share: float,
    queues: np.ndarray,
    profiles: np.ndarray,
    bounds: np.ndarray,
    sizes: np.ndarray,
    cumulative_weights: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Fill `share` of the slots from the first `sizes` items of each region; the rest are -1."""
    drawn = np.full((len(users), count), -1, np.int32)
    for example in order:
        user = users[example]
        profile = profiles[user]
        cumulative = cumulative_weights[profile]
        if cumulative[-1] > 0:
            for slot in range(min(count, int(share * count + rng.random()))):
                region = np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right")
                rank = bounds[profile, region] + int(rng.random() * sizes[profile, region])
                drawn[example, slot] = queues[user, rank]
    return drawn


@compile_kernel
def _draw_by_rejection(
    users: np.ndarray,
    order: np.ndarray,
    drawn: np.ndarray,
    queues: np.ndarray,
    profiles: np.ndarray,
    bounds: np.ndarray,
    negative_weights: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    n_items: int,
    rng: np.random.Generator,
) -> None:
    """Fill the -1 slots of `drawn` by rejection sampling: the distant region needs no storage."""
    # An entry is `offset` + the acceptance probability. Lower values are stale.
    acceptance = np.zeros(n_items)
    offset, previous_user = 0.0, -1
    for example in order:
        user = users[example]
        if user != previous_user:
            offset, previous_user, profile = offset + 2, user, profiles[user]
            for region, weight in enumerate(negative_weights[profile]):
                for rank in range(bounds[profile, region], bounds[profile, region + 1]):
                    acceptance[uint32(queues[user, uint32(rank)])] = offset + weight
            for item in indices[indptr[user] : indptr[user + 1]]:
                acceptance[item] = offset
        for slot in range(drawn.shape[1]):
            if drawn[example, slot] < 0:
                for _ in range(_MAX_REJECTIONS):
                    item = uint32(rng.random() * n_items)
                    if acceptance[item] < offset or rng.random() < acceptance[item] - offset:
                        break
                drawn[example, slot] = item


@partial(compile_kernel, fastmath=True)
def _reweight_pool(
    users: np.ndarray,
    slot_by_item: np.ndarray,
    weights: np.ndarray,
    core_share: float,
    queues: np.ndarray,
    profiles: np.ndarray,
    bounds: np.ndarray,
    core_sizes: np.ndarray,
    negative_weights: np.ndarray,
) -> None:
    # 1 − w², negated for the core set. The last slot takes the items outside the pool.
    signed_weights, zero = np.empty(weights.shape[1] + 1, np.float32), np.float32(0)
    for example, user in enumerate(users):
        profile, queue, row = profiles[user], queues[user], weights[example]
        signed_weights[:] = 1
        for region, weight in enumerate(negative_weights[profile]):
            core_end = bounds[profile, region] + core_sizes[profile, region]
            for rank in range(bounds[profile, region], bounds[profile, region + 1]):
                signed_weight = -weight if rank < core_end else weight
                signed_weights[uint32(slot_by_item[uint32(queue[uint32(rank)])])] = signed_weight
        total = damped_total = core_total = zero
        for slot in range(len(row)):
            total += row[slot]
            damped_total += row[slot] * abs(signed_weights[slot])
            core_total += row[slot] * max(-signed_weights[slot], zero)
        share = core_share if core_total > 0 else zero
        damped_scale = np.float32((1 - share) * total / (damped_total + 1e-30))
        core_scale = np.float32(share * total / (core_total + 1e-30))
        for slot in range(len(row)):
            row[slot] *= (
                abs(signed_weights[slot]) * damped_scale
                + max(-signed_weights[slot], zero) * core_scale
            )
