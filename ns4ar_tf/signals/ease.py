"""EASE (Steck, 2019): a ridge regression of each item's clicks on those of the others.

The exact solution inverts an items × items matrix. A large catalogue is therefore solved in
overlapping blocks of similar items, and each item keeps its largest weights.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.signals.affinity import get_similarity
from ns4ar_tf.signals.base import Signal

MAX_EXACT_ITEMS = 8000
MAX_BLOCK_TARGETS = 512
MAX_BLOCK_ITEMS = 2048
MAX_WEIGHTS_PER_ITEM = 500
# A popular item is co-clicked with more items than a block holds, so it is regressed on all.
POPULAR_ITEM_COUNT = 3000
MAX_WEIGHTS_PER_POPULAR_ITEM = 4000


class Block(NamedTuple):
    """The items of one regression. The first `target_count` are predicted from all of them."""

    items: np.ndarray
    target_count: int


class EASE(Signal):
    choices = {"ridge": (200, 60, 20, 1000, 5000)}

    def fit(self, ridge: float = 200) -> ItemToItem:
        n_items = self.data.n_items
        if n_items <= MAX_EXACT_ITEMS:
            weights = self._solve_block(Block(np.arange(n_items), n_items), ridge)
            return ItemToItem(sparse.csr_array(weights.T))
        is_popular = np.zeros(n_items, bool)
        is_popular[_find_largest(self.data.popularity, POPULAR_ITEM_COUNT)] = True
        targets, rows = [], []
        for block in self._blocks:
            weights, items = self._solve_block(block, ridge), block.items[: block.target_count]
            mask = is_popular[items]
            extended = self._extend_weights(weights[mask], items[mask], block, ridge)
            targets += [items[~mask], items[mask]]
            rows += [
                self._prune_weights(weights[~mask], block.items, MAX_WEIGHTS_PER_ITEM),
                self._prune_weights(extended, np.arange(n_items), MAX_WEIGHTS_PER_POPULAR_ITEM),
            ]
        by_target = sparse.vstack(rows, format="csr")[np.argsort(np.concatenate(targets))]
        return ItemToItem(by_target.T.tocsr())

    @cached_property
    def _blocks(self) -> list[Block]:
        """Blocks in which each item is a target once. Each grows from its most clicked target."""
        similarity, popularity_scale = get_similarity(self.data), np.sqrt(self.data.popularity)
        is_pending, blocks = np.ones(self.data.n_items, bool), []
        for seed in np.argsort(-self.data.popularity, kind="stable"):
            if not is_pending[seed]:
                continue
            is_pending[seed] = False
            one_hop = similarity[[seed]]
            two_hops = (one_hop + one_hop @ similarity).toarray()[0]
            targets = np.append(seed, _find_largest(two_hops * is_pending, MAX_BLOCK_TARGETS - 1))
            is_pending[targets] = False
            relevance = similarity[targets].sum(axis=0) * popularity_scale
            relevance[targets] = 0
            inputs = _find_largest(relevance, MAX_BLOCK_ITEMS - len(targets))
            blocks.append(Block(np.append(targets, inputs), len(targets)))
        return blocks

    def _solve_block(self, block: Block, ridge: float) -> np.ndarray:
        """The weights [targets, items] of the items of `block` for each of its targets."""
        clickers = self.data.clickers[block.items]
        gram = (clickers @ clickers.T).toarray()
        gram[np.diag_indices_from(gram)] += ridge
        factor = linalg.cho_factor(gram.T, overwrite_a=True, check_finite=False)
        identity = np.eye(len(gram), block.target_count, dtype=gram.dtype, order="F")
        weights = linalg.cho_solve(factor, identity, overwrite_b=True, check_finite=False).T
        weights /= -weights.diagonal()[:, None]
        np.fill_diagonal(weights, 0)
        return weights

    def _extend_weights(
        self, weights: np.ndarray, targets: np.ndarray, block: Block, ridge: float
    ) -> np.ndarray:
        """[targets, catalogue]: the `weights` of `block`, and those of the items outside it.

        These take one step of preconditioned gradient descent, with an exact line search.
        """
        clicks, clickers = self.data.clicks, self.data.clickers
        residuals = clickers[targets].T.toarray() - clickers[block.items].T @ weights.T
        gradients = clickers @ residuals
        gradients[block.items] = 0
        steps = gradients / (self.data.popularity + ridge).astype(np.float32)[:, None]
        curvatures = np.square(clicks @ steps).sum(axis=0) + ridge * np.square(steps).sum(axis=0)
        steps *= (gradients * steps).sum(axis=0) / np.where(curvatures > 0, curvatures, 1)
        steps[block.items] = weights.T
        return steps.T

    def _prune_weights(
        self, weights: np.ndarray, items: np.ndarray, max_count: int
    ) -> sparse.csr_array:
        """[targets, catalogue]: the `max_count` largest absolute `weights` [targets, `items`]."""
        count = min(max_count, len(items))
        columns = np.argpartition(-np.abs(weights), count - 1, axis=1)[:, :count]
        values = np.take_along_axis(weights, columns, axis=1)
        indptr = count * np.arange(len(weights) + 1, dtype=np.int32)
        arrays = (values.ravel(), items[columns].astype(np.int32).ravel(), indptr)
        return sparse.csr_array(arrays, shape=(len(weights), self.data.n_items))


def _find_largest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of at most `count` positive `values`, the largest first."""
    positive = np.flatnonzero(values > 0)
    return positive[np.argsort(-values[positive], kind="stable")[:count]]
