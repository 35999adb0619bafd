"""The result of splitting: three views of one table, and the held-out clicks."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.data.matrices import hash_matrices, make_binary_matrix, subtract_pairs
from ns4ar_tf.data.splitters.settings import SPLIT_VERSION, SplitSettings
from ns4ar_tf.data.table import CLICK, IMPRESSION, TEST, TRAIN, VALID, InteractionTable


@dataclass(frozen=True, eq=False)
class Split:
    """A split data set. Without `repeats`, no pair is in two of `train`, `valid` and `test`.

    After a split at dates, ids are numbered by the partition that they first appear in, and `train`
    and `before_test` end where the ids of the future begin. The other matrices span every id.

    Args:
        name: The data set's name.
        user_ids: Each user index's id, as text.
        item_ids: Each item index's id, as text.
        integer_users: Whether the caller's user ids were integers.
        integer_items: Whether the caller's item ids were integers.
        train: The training partition.
        before_test: The training and validation partitions.
        everything: Every row.
        valid: Users × items, the validation clicks.
        test: Users × items, the test clicks. Empty if a split directory has no test file.
        method: "time", "random", "global_time", "last" or "given".
        removed: The number of clicks that were left out, by reason.
        is_chronological: Whether each partition follows the last, with no timestamp group divided.
        has_past_impressions: Whether the training impressions are known to precede the held-out
            clicks. If not, whether a pair was shown says more about the split than about the user.
        summary: The dates, the shares of new ids, or the reason for the method, as JSON values.
        version: The setting `split_version`.
        population_hash: If these users are a sample of a log, the hash of that whole log.
    """

    name: str
    user_ids: np.ndarray
    item_ids: np.ndarray
    integer_users: bool
    integer_items: bool
    train: Interactions
    before_test: Interactions
    everything: Interactions
    valid: sparse.csr_array
    test: sparse.csr_array
    method: str
    removed: dict[str, int]
    is_chronological: bool = False
    has_past_impressions: bool = True
    summary: dict[str, Any] = field(default_factory=dict)
    version: int = SPLIT_VERSION
    population_hash: str = ""

    @classmethod
    def from_table(
        cls, dataset: Dataset, table: InteractionTable, method: str, settings: SplitSettings
    ) -> Split:
        """The split that the partitions of `table` describe.

        Args:
            dataset: Gives the ids.
            table: The rows of `dataset`, sorted and with partitions.
            method: The name of the splitter.
            settings: The splitter's settings.
        """
        everything = Interactions(
            table, dataset.shape, repeats=settings.repeats, event_names=dataset.event_names
        )
        train, before_test = (replace(everything, max_partition=last) for last in (TRAIN, VALID))
        all_valid, all_test = (_make_partition_matrix(everything, CLICK, p) for p in (VALID, TEST))
        valid = subtract_pairs(all_valid, train.excluded_items)
        test = subtract_pairs(all_test, before_test.excluded_items)
        removed = {
            "validation clicks also in training": all_valid.nnz - valid.nnz,
            "test clicks also in training or validation": all_test.nnz - test.nnz,
        }
        if method != "given":
            removed = {
                "held-out repeats, which only --repeats makes targets": sum(removed.values())
            }
        return cls(
            dataset.name,
            dataset.user_ids,
            dataset.item_ids,
            dataset.integer_users,
            dataset.integer_items,
            train,
            before_test,
            everything,
            valid,
            test,
            method,
            removed,
            version=settings.split_version,
        )

    @cached_property
    def test_shown(self) -> sparse.csr_array:
        """Users × items: the test partition's impressions that were never clicked."""
        impressions = _make_partition_matrix(self.everything, IMPRESSION, TEST)
        return subtract_pairs(impressions, self.everything.clicks)

    def add_features(
        self,
        item_features: sparse.csr_array | None,
        user_features: sparse.csr_array | None,
        categories: dict[str, np.ndarray],
    ) -> Split:
        """The split with `item_features`, `user_features` and `categories` in each view."""
        return self._replace_in_views(
            features=item_features, user_features=user_features, categories=categories
        )

    def mark_as_sample(self, user_ids: np.ndarray, table: InteractionTable) -> Split:
        """This split as that of a sample of the log with `user_ids` and the sorted `table`."""
        hasher = hashlib.sha256("\0".join(user_ids).encode())
        _hash_table(hasher, table)
        return replace(self._replace_in_views(is_sample=True), population_hash=hasher.hexdigest())

    def _replace_in_views(self, **changes: Any) -> Split:
        everything = replace(self.everything, **changes)
        train, before_test = (
            replace(everything, max_partition=view.max_partition).resize(view.shape)
            for view in (self.train, self.before_test)
        )
        return replace(self, train=train, before_test=before_test, everything=everything)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the ids, of every column of the table, and of the features."""
        data = self.everything
        hasher = hashlib.sha256("\0".join([*self.user_ids, *self.item_ids]).encode())
        if self.version == 1:  # it covers only the pairs, the clicks' times and the item features
            pairs = (self.train.clicks, self.train.shown, self.valid, self.test, data.shown)
            hasher.update(hash_matrices(*pairs).encode())
            if self.is_chronological and data.events:
                hasher.update(data.events.times.data)
            if data.features is not None:
                hasher.update(hash_matrices(data.features).encode())
            return hasher.hexdigest()[:16]
        hasher.update(json.dumps([self.version, data.repeats, data.event_names]).encode())
        hasher.update(self.population_hash.encode())
        _hash_table(hasher, data.table)
        for features in (data.features, data.user_features):
            hasher.update(b"" if features is None else hash_matrices(features).encode())
        return hasher.hexdigest()[:16]


def _hash_table(hasher: Any, table: InteractionTable) -> None:
    for column in table.columns.values():
        hasher.update(np.ascontiguousarray(column).data)


def _make_partition_matrix(data: Interactions, event_type: int, partition: int) -> sparse.csr_array:
    table = data.table
    rows = (table.event_types == event_type) & (table.partitions == partition)
    return make_binary_matrix(table.users[rows], table.items[rows], data.shape)
