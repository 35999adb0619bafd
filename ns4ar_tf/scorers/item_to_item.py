"""Scorers that multiply the query's weighted history by a sparse matrix."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from scipy import sparse

from ns4ar_tf.data.events import Events
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import sum_by_pair
from ns4ar_tf.data.table import CLICK
from ns4ar_tf.scorers.base import Scorer, get_position_weights
from ns4ar_tf.utils.sparse_products import multiply_sparse

_MIN_VECTORIZED_LENGTH = 500  # for fewer values, five calls cost more than one slow loop


@dataclass(frozen=True, eq=False)
class ItemToItem(Scorer):
    """The query's weighted history times a sparse matrix. An item that it does not reach scores 0.

    Args:
        matrix: [items, items], from a history's item to a scored one. None scores the history.
        source: Whether the history is the clicks, or the items that were shown and not clicked.
        places: The weight of the latest click, of the one before it, and so on. Earlier clicks
            weigh 0. By default each clicked item weighs 1.
        mean_life: A click weighs less by a factor e for each such span of its age.
        item_scale: [items], multiplies the sum that reaches each item.
        standardized: Whether to divide a query's sums by their deviation over the catalogue.
        gain: If given, a sum a then becomes ln(1 + gain × a).
        spread_of: The name of a signal of vectors, whose deviation then multiplies the scores.
        event_name: Another event type, such as "view", to take as the history instead of clicks.
        reference_time: The timestamp that ages count from. By default, the user's latest event's.
        uses_weights: Whether each event is multiplied by the square root of its weight.
        fitted_item_count: If items were added after the fit, the size of the catalogue before
            that, over which `standardized` still takes the deviation.
    """

    matrix: sparse.csr_array | None = None
    source: Literal["clicks", "shown"] = "clicks"
    places: np.ndarray | None = None
    mean_life: float | None = None
    item_scale: np.ndarray | None = None
    standardized: bool = False
    gain: float | None = None
    spread_of: str | None = None
    event_name: str | None = None
    reference_time: float | None = None
    uses_weights: bool = False
    fitted_item_count: int | None = None

    @property
    def weighting_key(self) -> tuple[Any, ...]:
        """Scorers with equal keys weigh a history alike."""
        decay = id(self.places), self.mean_life, self.reference_time
        return self.source, self.event_name, self.uses_weights, *decay

    def weigh_history(self, history: Interactions) -> sparse.csr_array:
        """[B, items]: the weight of each item in each row of `history`."""
        if (weighted := self._weigh_events(history)) is None:
            return self._get_pairs(history)
        events, weights = weighted
        rows = weights > 0
        return sum_by_pair(events.users[rows], events.items[rows], weights[rows], history.shape)

    def weigh_single_history(self, history: Interactions) -> tuple[np.ndarray, np.ndarray]:
        """`weigh_history` of a one-row `history`, as items, which may repeat, and their weights."""
        if (weighted := self._weigh_events(history)) is None:
            pairs = self._get_pairs(history)
            return pairs.indices, pairs.data
        events, weights = weighted
        return events.items, np.fmax(weights, 0)  # an event without a timestamp has NaN

    def score_histories(self, history: Interactions) -> sparse.csr_array:
        """[B, items] for the rows of `history`, before `spread_of`."""
        weights = self.weigh_history(history)
        sums = weights.copy() if self.matrix is None else multiply_sparse(weights, self.matrix)
        sums.data = self.transform_sums(sums.indptr, sums.indices, sums.data, sums.shape[1])
        return sums

    def transform_sums(
        self, row_starts: np.ndarray, columns: np.ndarray, sums: np.ndarray, column_count: int
    ) -> np.ndarray:
        """The scores for the entries of a CSR matrix of `sums`, which it overwrites."""
        if self.item_scale is not None:
            sums *= self.item_scale.take(columns)
        if self.standardized:
            count = self.fitted_item_count or column_count
            sums /= _compute_row_deviations(row_starts, sums, count).repeat(np.diff(row_starts))
        return sums if self.gain is None else _compute_log1p(sums * np.float32(self.gain))

    def compute_history_shares(self, history: Interactions, item: int) -> np.ndarray:
        """[items]: the share of `item`'s score that is due to each item of a one-row `history`."""
        weights = self.weigh_history(history)
        if self.matrix is None:
            links = (weights.indices == item).astype(np.float32)
        else:
            links = self.matrix[weights.indices][:, [item]].toarray()[:, 0]
        contributions = np.bincount(weights.indices, weights.data * links, history.n_items)
        return contributions / (contributions.sum() or 1)

    def _get_event_type(self, history: Interactions) -> int:
        return CLICK if self.event_name is None else history.event_types[self.event_name]

    def _get_pairs(self, history: Interactions) -> sparse.csr_array:
        if self.source == "shown":
            return history.shown
        return history.get_matrix(self._get_event_type(history))

    def _weigh_events(self, history: Interactions) -> tuple[Events, np.ndarray] | None:
        """The events and their weights, or None if each of `_get_pairs` weighs 1."""
        is_timed = history.has_timestamps and not (self.places is None and self.mean_life is None)
        if self.source == "shown" or not (is_timed or self.uses_weights):
            return None
        events = history.get_events(self._get_event_type(history))
        weights = np.ones(len(events.items), np.float32)
        if self.uses_weights and events.weights is not None:
            weights *= np.sqrt(events.weights)
        if is_timed and self.places is not None:
            weights *= get_position_weights(self.places, *events.positions)
        if is_timed and self.mean_life is not None:
            weights *= np.exp(-events.get_ages(self.reference_time) / self.mean_life)
        return events, weights


@dataclass(frozen=True, eq=False)
class ItemToGroup(ItemToItem):
    """Scores groups of items, such as categories. It is a reranker's feature, and no signal.

    Args:
        matrix: [items, groups].
        groups: [items], the column of `matrix` whose score each item takes.
    """

    groups: np.ndarray = field(kw_only=True)


def _compute_log1p(values: np.ndarray) -> np.ndarray:
    """`np.log1p`, overwriting `values`. Without AVX-512, NumPy vectorises only `np.log`."""
    if len(values) < _MIN_VECTORIZED_LENGTH:
        return np.log1p(values, out=values)
    sums = values + 1
    values -= sums - 1  # the rounding error of `sums`, which the next line scales by the slope
    values /= sums
    values += np.log(sums, out=sums)
    return values


def _compute_row_deviations(
    row_starts: np.ndarray, sums: np.ndarray, column_count: int
) -> np.ndarray:
    """[B], over `column_count` values, zeros included. A deviation of 0 counts as 1."""
    has_entries = np.diff(row_starts) > 0
    mean, mean_square = (
        np.add.reduceat(values, row_starts[:-1][has_entries]).astype(float) / column_count
        for values in (sums, sums**2)
    )
    variances = np.zeros(len(has_entries))
    variances[has_entries] = mean_square - mean**2
    return np.sqrt(np.where(variances > 0, variances, 1)).astype(np.float32)
