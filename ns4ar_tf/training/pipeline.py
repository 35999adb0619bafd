"""The graph model's batches. A batch depends only on the seed, its epoch and its index."""

from functools import lru_cache

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import get_row_indices
from ns4ar_tf.encoders import subgraph
from ns4ar_tf.errors import InputError
from ns4ar_tf.training.batches import Batches
from ns4ar_tf.training.model import LossModel
from ns4ar_tf.utils.parallel import split_into_slices

# Clicks proposed in one call. Work per user, such as reading a queue, is shared within it.
_CLICKS_PER_BLOCK = 2**18
# With a pool, this many of a user's clicks share a batch, and so one row of the pool's scores.
_USER_RUN_LENGTH = 64
# The arrays whose lengths vary from batch to batch.
_RAGGED_KEYS = {"first", "own", "weights", *subgraph.BATCH_KEYS}


def _get_trainable_clicks(
    clicks: sparse.csr_array, data: Interactions
) -> tuple[np.ndarray, np.ndarray]:
    """The clicks' users and items, without users who clicked everything and have no negative."""
    users = get_row_indices(clicks)
    has_negative = data.activity[users] < data.n_items
    if not clicks.nnz:
        raise InputError("There are no clicks to make batches of.")
    if not has_negative.any():
        raise InputError("Every user clicked every item, so there is nothing to learn from.")
    return users[has_negative], clicks.indices[has_negative].astype(np.int32)


def _shuffle_in_runs(users: np.ndarray, run_length: int, rng: np.random.Generator) -> np.ndarray:
    """A permutation of the sorted `users` that keeps `run_length` clicks of a user adjacent."""
    within_users = np.argsort(users.astype(np.int64) << 32 | rng.integers(2**32, size=len(users)))
    counts = np.bincount(users)
    positions = np.arange(len(users)) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.flatnonzero(positions % run_length == 0)
    order = rng.permutation(len(starts))
    sizes = np.diff(starts, append=len(users))[order]
    offsets = np.repeat(starts[order] - (np.cumsum(sizes) - sizes), sizes)
    return within_users[offsets + np.arange(len(users))]


class Pipeline(Batches):
    """Shuffled clicks with the sampler's proposals. Each worker draws only its shard.

    Args:
        model: The model whose sampler draws the negatives.
        replicas: The devices that share a step, over all workers.
        workers: The processes that share the users.
        clicks: Users × items, to use instead of the training clicks, as for a held-out loss.
    """

    _ragged_keys = _RAGGED_KEYS

    def __init__(
        self,
        model: LossModel,
        replicas: int = 1,
        workers: int = 1,
        clicks: sparse.csr_array | None = None,
    ) -> None:
        self._sampler, context = model.sampler, model.sampler.context
        self._seed, self._fanout = context.seed, model.settings.fanout
        self._edges, self._hops = (
            model.encoder.pooling,
            getattr(model.encoder.settings, "layers", 0),
        )
        data = model.sampler.data
        users, items = _get_trainable_clicks(data.clicks if clicks is None else clicks, data)
        self.steps_per_epoch = -(-len(users) // (context.batch_size * replicas))
        self.clicks_per_epoch = self.steps_per_epoch * context.batch_size * replicas

        self._shard = context.users or range(data.n_users)
        shard_clicks = slice(*np.searchsorted(users, [self._shard.start, self._shard.stop]))
        self._users, self._items = users[shard_clicks], items[shard_clicks]
        self._shape = (self.steps_per_epoch * replicas // workers, context.batch_size)
        is_per_batch = self._sampler.shares_negatives or self._fanout
        block_size = 1 if is_per_batch else max(1, _CLICKS_PER_BLOCK // context.batch_size)
        self._blocks = split_into_slices(self._shape[0], block_size)
        self._get_order = lru_cache(maxsize=1)(self._shuffle)

    def _shuffle(self, epoch: int) -> np.ndarray:
        """[batches, batch size] click indices. The last batch wraps around, to keep its size."""
        rng = np.random.default_rng([self._seed, 2, epoch, self._shard.start])
        if self._sampler.shares_negatives:
            order = _shuffle_in_runs(self._users, _USER_RUN_LENGTH, rng)
        else:
            order = rng.permutation(len(self._users))
        return np.resize(order, self._shape)

    def draw_batches(self, epoch: int, block: slice) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([self._seed, 3, epoch, self._shard.start, block.start])
        clicks = self._get_order(epoch)[block]
        users, items = self._users[clicks], self._items[clicks]
        proposal = self._sampler.draw(users.ravel(), items.ravel(), rng)
        if self._fanout:
            scored_items = [proposal[key] for key in self._sampler.item_keys if key in proposal]
            seeds = users, np.concatenate([items, *scored_items], axis=None)
            proposal |= subgraph.sample_subgraph(self._edges, seeds, self._hops, self._fanout, rng)
        return {
            name: array.reshape(len(clicks), len(array) // len(clicks), *array.shape[1:])
            for name, array in proposal.items()
        } | {
            "users": users,
            "items": items,
            "epoch": np.full(len(clicks), epoch, np.int32),
            "seed": rng.integers(2**30, size=(len(clicks), 2), dtype=np.int32),
        }
