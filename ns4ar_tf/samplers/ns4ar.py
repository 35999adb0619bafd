"""NS4AR: Algorithm 4's draw from each user's weighted regions."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ns4ar_tf.regions.build import build_regions
from ns4ar_tf.regions.strata import Strata
from ns4ar_tf.samplers.base import Proposal
from ns4ar_tf.samplers.exposure import compute_amplification, select_shown_item
from ns4ar_tf.samplers.pool import MAX_PER_USER_NEGATIVES, Pool
from ns4ar_tf.samplers.popularity import Popularity
from ns4ar_tf.samplers.settings import NS4ARSettings
from ns4ar_tf.samplers.step import Choice, Step
from ns4ar_tf.sparse_rows import draw_present

_DEFAULT_QUEUE_DRAWS = 32  # more draws are slower and do not improve validation
_MAX_SMALL_POOL_SIZE = 256
# If so few negatives were shared, each would receive the gradient of a whole batch.
_MAX_UNSHARED_POOL_SIZE = 32


class NS4AR(Popularity):
    """Draws a stratified pool from the regions or, without a pool, selects hard candidates."""

    Settings = NS4ARSettings

    def setup(self) -> None:
        if self.shares_negatives:  # only a pool is drawn by popularity
            super().setup()
        context, settings = self.context, self.settings
        if not (settings.core_share or settings.shown_weight):  # nothing else reads the core set
            settings = settings.model_copy(update={"selection": "none"})
        self.regions = build_regions(self.data, settings, context.cache_dir, context.users)

    @property
    def shares_negatives(self) -> bool:
        per_click = self.settings.only_regions or self.settings.shown_weight
        return super().shares_negatives and not per_click

    def propose(self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator) -> Proposal:
        settings = self.settings
        share = 1.0 if settings.only_regions else settings.core_share
        candidates = self.regions.draw_negatives(
            users, settings.candidates, share, self.data.clicks, rng
        )
        return {"candidates": candidates}

    def propose_pool(
        self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator
    ) -> Proposal:
        if self.settings.region_share != 0:
            return self._propose_stratified(users, rng)
        proposal = super().propose_pool(users, items, rng)
        share = self.settings.core_share
        self.regions.reweight_pool(users, proposal["pool"], proposal["weights"], share)
        return proposal

    @cached_property
    def strata(self) -> Strata:
        """The allocation of the draws from a user's queue to its regions."""
        return Strata.from_regions(
            self.regions, self._get_queue_draw_count(), self.settings.core_share
        )

    def _get_queue_draw_count(self) -> int:
        pool_size, share = self.settings.pool, self.settings.region_share
        if pool_size >= self.data.n_items:
            return 0  # the pool holds every item
        if share is not None:  # at least one draw remains for the distant region
            return min(round(share * pool_size), MAX_PER_USER_NEGATIVES, pool_size - 1)
        if pool_size <= _MAX_SMALL_POOL_SIZE:
            return min(pool_size // 2, _DEFAULT_QUEUE_DRAWS)
        # In a large pool the gain is small, so the count is capped at the mean clicks per user.
        mean_clicks = self.data.clicks.nnz // int(np.count_nonzero(self.data.activity))
        return min(mean_clicks, _DEFAULT_QUEUE_DRAWS)

    def _propose_stratified(self, users: np.ndarray, rng: np.random.Generator) -> Proposal:
        """Draw part of the pool from each user's queue, and the remainder by popularity."""
        count = self.settings.pool - self.strata.count
        is_shared = count > _MAX_UNSHARED_POOL_SIZE or count >= self.data.n_items
        shared_count, per_user_count = (count, 0) if is_shared else (0, count)
        pool = Pool.draw(self.item_weights, len(users), shared_count, per_user_count, rng)
        queue_items = self.strata.draw(users, rng)
        per_user_items = np.hstack([pool.per_user_items, np.maximum(queue_items, 0)])
        pool = replace(pool, per_user_items=per_user_items)
        proposal = self.make_pool_proposal(pool, users)
        weights = proposal["weights"]
        weights[:, len(pool.shared_items) + per_user_count :] *= queue_items >= 0
        pool_rates = self.item_weights / pool.importance_weights
        self.strata.reweight(users, pool.shared_items, per_user_items, weights, pool_rates)
        return proposal

    def draw(self, users: np.ndarray, items: np.ndarray, rng: np.random.Generator) -> Proposal:
        proposal = super().draw(users, items, rng)
        return proposal | self._propose_shown(users, rng) | self._propose_weak_positives(users, rng)

    def _propose_shown(self, users: np.ndarray, rng: np.random.Generator) -> Proposal:
        if not (self.settings.shown_weight and self.data.shown.nnz):
            return {}
        shown = draw_present(self.data.shown, users, self.settings.candidates, rng)
        share = np.float32(self.settings.shown_weight) * (shown[:, :1] >= 0)
        shown = np.maximum(shown, 0)
        _, in_core = self.regions.locate(users, shown)
        return {"shown": shown, "beta": compute_amplification(in_core), "shown_share": share}

    def _propose_weak_positives(self, users: np.ndarray, rng: np.random.Generator) -> Proposal:
        if not self.settings.weak_weight:
            return {}
        weak = self.regions.draw_positives(users, self.settings.weak_positives, rng)
        weights = np.float32(self.settings.weak_weight / weak.shape[1]) * (weak >= 0)
        return {"weak": np.maximum(weak, 0), "weak_weights": weights}

    def select(self, step: Step) -> Choice:
        choice, batch = super().select(step), step.batch
        if "shown" in batch:
            share, shown = batch["shown_share"], step.score(select_shown_item(step))
            choice = replace(choice, scores=(1 - share) * choice.scores + share * shown)
        if "weak" in batch:
            weak = step.score(batch["weak"])
            choice = replace(choice, weak_scores=weak, weak_weights=batch["weak_weights"])
        return choice
