"""The users and items that were removed from a run, and that later data must not bring back."""

import hashlib
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from ns4ar_tf.data.attributes import AttributeTable
from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.kcore import select_ids


@dataclass(frozen=True, eq=False)
class Removals:
    """Ids need not be known to the run: their events may arrive later.

    Args:
        user_hashes: By salt, the sorted uint64 hashes of user ids. A run has several salts only
            after it has replaced another run with removals.
        item_ids: The sorted ids of the items that are never listed.
    """

    user_hashes: dict[str, np.ndarray] = field(default_factory=dict)
    item_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, object))

    def __bool__(self) -> bool:
        return bool(self.user_hashes) or len(self.item_ids) > 0

    @property
    def user_count(self) -> int:
        return sum(map(len, self.user_hashes.values()))

    def find_users(self, user_ids: Collection[str]) -> np.ndarray:
        """Whether each of `user_ids` was removed."""
        is_removed = np.zeros(len(user_ids), bool)
        for salt, hashes in self.user_hashes.items():
            is_removed |= np.isin(_hash_ids(user_ids, salt), hashes)
        return is_removed

    def has_users_of(self, other: Removals) -> bool:
        """Whether these removals have every user hash of `other`."""
        return all(
            np.isin(hashes, self.user_hashes.get(salt, hashes[:0])).all()
            for salt, hashes in other.user_hashes.items()
        )

    def add_ids(self, user_ids: np.ndarray, item_ids: np.ndarray) -> Removals:
        """These removals with `user_ids` and `item_ids`."""
        user_ids = user_ids[~self.find_users(user_ids)]
        salt = next(iter(self.user_hashes), None) or secrets.token_hex(16)
        hashes = {salt: _hash_ids(user_ids, salt)} if len(user_ids) else {}
        return self.merge(Removals(hashes, item_ids))

    def drop_ids(self, user_ids: np.ndarray, item_ids: np.ndarray) -> Removals:
        """These removals without `user_ids` and `item_ids`."""
        user_hashes = {
            salt: remaining
            for salt, hashes in self.user_hashes.items()
            if len(remaining := np.setdiff1d(hashes, _hash_ids(user_ids, salt)))
        }
        return Removals(user_hashes, np.array(sorted({*self.item_ids} - {*item_ids}), object))

    def merge(self, other: Removals) -> Removals:
        """The union of these removals and `other`."""
        user_hashes = dict(self.user_hashes)
        for salt, hashes in other.user_hashes.items():
            user_hashes[salt] = np.union1d(user_hashes.get(salt, hashes), hashes)
        return Removals(user_hashes, np.array(sorted({*self.item_ids, *other.item_ids}), object))

    def filter_events(self, dataset: Dataset) -> Dataset:
        """`dataset` without the ids and the events of removed users."""
        if not (is_removed := self.find_users(dataset.user_ids)).any():
            return dataset
        return select_ids(dataset, ~is_removed, np.ones(len(dataset.item_ids), bool))

    def filter_user_table(self, table: AttributeTable) -> AttributeTable:
        """`table` without the rows of removed users."""
        if not (is_removed := self.find_users(table.ids)).any():
            return table
        columns = {name: cells[~is_removed] for name, cells in table.columns.items()}
        return replace(table, ids=table.ids[~is_removed], columns=columns)


def _hash_ids(ids: Collection[str], salt: str) -> np.ndarray:
    """The keyed BLAKE2b hash of each id. "7.0" hashes as "7", to which `resolve_ids` maps it."""
    key = bytes.fromhex(salt)
    texts = (whole if (whole := text.removesuffix(".0")).isdigit() else text for text in ids)
    digests = (hashlib.blake2b(text.encode(), digest_size=8, key=key).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")
