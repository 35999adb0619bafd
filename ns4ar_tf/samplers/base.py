"""The base class of samplers. It guarantees that no clicked item is a negative."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ns4ar_tf import settings as base_settings
from ns4ar_tf.backend import keras
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.samplers.settings import SamplerSettings
from ns4ar_tf.samplers.step import Choice, Step, select_hardest
from ns4ar_tf.sparse_rows import contains_pairs, draw_absent

type Proposal = dict[str, np.ndarray]
_MAX_REDRAW_ROUNDS = 16


@dataclass(frozen=True)
class Context:
    """The properties of the training run that a sampler may depend on."""

    batch_size: int
    dim: int  # of the final embeddings
    seed: int = 0
    cache_dir: str | None = None
    users: range | None = None  # this worker's users; None is all users


class Sampler(keras.layers.Layer):
    """Chooses negatives. A subclass overrides `propose`, `select` or both.

    Args:
        data: The training interactions.
        settings: An instance of the class's `Settings`.
        context: The run's batch size, embedding dimension, seed and cache directory.
    """

    Settings: ClassVar[type[base_settings.Settings]] = SamplerSettings
    # The keys of a proposal that hold items which `select` may score.
    item_keys: ClassVar[tuple[str, ...]] = ("candidates", "pool", "own", "shown", "weak")
    # Whether `select` also scores items from its state, which is incompatible with `fanout`.
    remembers_items: ClassVar[bool] = False

    def __init__(self, data: Interactions, settings: Any, context: Context) -> None:
        super().__init__()
        self.data, self.settings, self.context = data, settings, context
        start = time.perf_counter()
        self.setup()
        self.setup_seconds = time.perf_counter() - start
        self.built = True

    def setup(self) -> None:
        """Precompute, once. Create mutable state with `add_state` or `add_weight`."""

    @cached_property
    def item_weights(self) -> np.ndarray:
        """The relative sampling frequency [items] of each item. `setup` may assign it."""
        return np.ones(self.data.n_items)

    def add_state(
        self, name: str, shape: tuple[int, ...], dtype: str = "float32", **options: Any
    ) -> keras.Variable:
        """Create a zero-initialised variable that is checkpointed and not trainable.

        Args:
            name: The variable's name.
            shape: Its shape.
            dtype: Its dtype.
            **options: Further arguments of `add_weight`.
        """
        return self.add_weight(shape, "zeros", dtype, trainable=False, name=name, **options)

    def propose(self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator) -> Proposal:
        """Return arrays with one row per click, including "candidates" [B, M].

        Runs in the input pipeline, on any number of clicks, without the model. `draw` then replaces
        clicked candidates.

        Args:
            users: [B] user indices.
            items: [B] indices of the clicked items.
            rng: The random number generator.
        """
        count = getattr(self.settings, "candidates", None) or self.settings.negatives
        return {"candidates": self.unclicked(users, count, rng)}

    def select(self, step: Step) -> Choice:
        """Choose the negatives in the train step: by default, the highest-scoring candidates.

        Args:
            step: The batch and the current embeddings.
        """
        candidates, k = step.batch["candidates"], getattr(self.settings, "negatives", 1)
        if candidates.shape[1] > k:
            candidates = select_hardest(candidates, step.peek(candidates), k)
        return step.choose(candidates)

    def end_epoch(self, epoch: int, vectors: Callable[[], tuple[np.ndarray, np.ndarray]]) -> None:
        """Update the state after an epoch. By default, does nothing.

        Args:
            epoch: The zero-based epoch.
            vectors: Returns the vectors of all users and of all items, each [.., dim + 1].
        """

    @property
    def shares_negatives(self) -> bool:
        """Whether `draw` makes a pool for each user, which all of the user's clicks share."""
        return False

    def draw(self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator) -> Proposal:
        """Call `propose`, and replace each candidate that is clicked or -1 by a uniform draw.

        Args:
            users: [B] user indices.
            items: [B] indices of the clicked items.
            rng: The random number generator.
        """
        proposal = self.propose(users, items, rng)
        candidates = np.array(proposal["candidates"], np.int32)
        is_invalid = contains_pairs(self.data.clicks, users, candidates) | (candidates < 0)
        if is_invalid.any():
            rows, slots = np.nonzero(is_invalid)
            candidates[rows, slots] = self.unclicked(users[rows], 1, rng)[:, 0]
        return proposal | {"candidates": candidates}

    def unclicked(self, users: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw [B, count] items uniformly from those that each user has not clicked.

        Args:
            users: [B] user indices.
            count: The number of draws per user.
            rng: The random number generator.
        """
        return draw_absent(self.data.clicks, users, count, rng)

    def redraw_clicked(
        self, users: np.ndarray, count: int, draw: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Draw [B, count] items by rejection sampling, with a bounded number of rounds.

        Args:
            users: [B] user indices.
            count: The number of draws per user.
            draw: Returns the given number of item indices, independently of the user.
        """
        items = draw(len(users) * count)
        row_users, pending = np.repeat(users, count), np.arange(len(items))
        for _ in range(_MAX_REDRAW_ROUNDS):
            clicked = contains_pairs(self.data.clicks, row_users[pending], items[pending, None])
            pending = pending[clicked[:, 0]]
            if not len(pending):
                break
            items[pending] = draw(len(pending))
        return items.reshape(len(users), count)
