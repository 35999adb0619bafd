"""A sequence model's batches: each click with the sequence of clicks before it."""

from functools import lru_cache

import numpy as np

from ns4ar_tf.samplers.base import Sampler
from ns4ar_tf.training.batches import Batches
from ns4ar_tf.utils.parallel import split_into_slices

# Beyond the two maxima, each epoch trains on a new sample of the clicks.
_DEFAULT_STEPS, _MAX_STEPS, _MAX_BATCH_SIZE = 32, 64, 8192


class SequenceBatches(Batches):
    """Shuffled clicks, each with its negatives and "sequences", the items before it or -1.

    Args:
        sampler: Has a pool, and holds the clicks with their times.
        max_length: The length of a sequence. The latest click is first.
        replicas: The devices that share each step.
        workers: The processes that share the users.
    """

    def __init__(
        self, sampler: Sampler, max_length: int, replicas: int = 1, workers: int = 1
    ) -> None:
        data, context = sampler.data, sampler.context
        assert data.events is not None
        self._sampler, self._events, self._seed = sampler, data.events, context.seed
        self._max_length = max_length
        self._shard = context.users or range(data.n_users)
        self._is_target = data.events.is_first | data.repeats
        target_count = int(np.count_nonzero(self._is_target))
        batch_size = min(max(256, -(-target_count // _DEFAULT_STEPS)), _MAX_BATCH_SIZE)
        self.steps_per_epoch = min(-(-target_count // batch_size), _MAX_STEPS)
        self.clicks_per_epoch = self.steps_per_epoch * batch_size
        self._shape = (self.steps_per_epoch * replicas // workers, -(-batch_size // replicas))
        self._blocks = split_into_slices(self._shape[0], 1)
        self._get_epoch_order = lru_cache(maxsize=1)(self._shuffle)

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The items in order of time, and [batches, batch] indices of the targets among them."""
        events, shard = self._events, self._shard
        rng = np.random.default_rng([self._seed, 5, epoch, shard.start])
        order = events.shuffle_ties(rng)
        is_usable = np.arange(len(order)) > events.starts[events.users]  # a click came before
        is_usable &= (events.users >= shard.start) & (events.users < shard.stop)
        targets = np.flatnonzero(is_usable & self._is_target[order])
        return events.items[order], np.resize(rng.permutation(targets), self._shape)

    def draw_batches(self, epoch: int, block: slice) -> dict[str, np.ndarray]:
        events, (items, order) = self._events, self._get_epoch_order(epoch)
        rng = np.random.default_rng([self._seed, 6, epoch, self._shard.start, block.start])
        targets = order[block.start]
        users = events.users[targets]
        earlier = targets[:, None] - np.arange(1, self._max_length + 1)
        is_same_user = earlier >= events.starts[users, None]
        proposal = self._sampler.draw(users, items[targets], rng)
        batch = {
            "users": users,
            "items": items[targets],
            "sequences": np.where(is_same_user, items.take(earlier, mode="clip"), -1),
            "pool": proposal["pool"],
            "user_negatives": proposal["own"][proposal["rows"]],
            "weights": proposal["weights"][proposal["rows"]],
        }
        return {name: array[np.newaxis] for name, array in batch.items()}
