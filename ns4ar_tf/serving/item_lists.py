"""Converts a request's item lists, in any accepted container, to the model's indices."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ns4ar_tf.data.dataset import Dataset
from ns4ar_tf.data.ids import normalize_ids
from ns4ar_tf.data.table import InteractionTable
from ns4ar_tf.data.vocabulary import UNKNOWN, Vocabulary
from ns4ar_tf.errors import InputError
from ns4ar_tf.serving.batch import Unmatched


@dataclass(frozen=True, eq=False)
class ItemLists:
    """One list of items for each of some queries.

    Args:
        option: The name of the option that gave them.
        dataset: The lists in the caller's ids, with a user for each list.
        has_keys: Whether its user ids name the queries. If not, they are paired by position.
    """

    option: str
    dataset: Dataset
    has_keys: bool

    @classmethod
    def from_value(cls, option: str, value: Dataset | Mapping | list) -> ItemLists:
        """The lists in `value`, a result of `normalize_lists`. A flat list counts as one list."""
        if isinstance(value, Dataset):
            return cls(option, value, has_keys=True)
        if isinstance(value, Mapping):
            keys, lists = normalize_ids(value), list(map(normalize_lists, value.values()))
        else:
            lists = [value] if is_flat_list(value) else list(map(normalize_lists, value))
            keys = normalize_ids(range(len(lists)))
        if not all(map(is_flat_list, lists)):
            raise InputError(f"Each entry of {option} should be a list of item ids.")
        item_ids = normalize_ids([item for items in lists for item in items])
        users = np.repeat(np.arange(len(lists)), np.array(list(map(len, lists)), int))
        table = InteractionTable.from_pairs(users, np.arange(len(item_ids)))
        return cls(option, Dataset(option, keys, item_ids, table), isinstance(value, Mapping))

    def __len__(self) -> int:
        return len(self.dataset.user_ids)

    def add_event_types(self, labels: ItemLists, get_event_type: Callable[[str], int]) -> ItemLists:
        """These lists, with the event types that `labels`, of the same structure, names."""
        label_lists: dict[str, list[str]] = {}
        for user, label in zip(labels.dataset.table.users, labels.dataset.item_ids, strict=True):
            label_lists.setdefault(labels.dataset.user_ids[user], []).append(label)
        table, keys = self.dataset.table, self.dataset.user_ids
        item_counts = Counter(keys[table.users])
        if item_counts != Counter({key: len(names) for key, names in label_lists.items()}):
            raise InputError(
                f"{labels.option} should have the structure of {self.option}, "
                "with one event type for each item."
            )
        codes = {label: get_event_type(label) for label in dict.fromkeys(labels.dataset.item_ids)}
        event_types = [codes[label] for key in item_counts for label in label_lists[key]]
        return self.replace_event_types(np.array(event_types, np.uint8))

    def replace_event_types(self, event_types: np.ndarray) -> ItemLists:
        """These lists, with `event_types` for their rows."""
        table = replace(self.dataset.table, event_types=event_types)
        return replace(self, dataset=replace(self.dataset, table=table))


@dataclass(frozen=True, eq=False)
class IdResolver:
    """Looks up the ids of one request, and records those that match nothing.

    An unknown item is no error, since a catalogue gains items faster than a model is trained.

    Args:
        query_ids: The id of each query.
        known_query_ids: The model's ids of the same kind.
        items: The model's items.
        unmatched: Receives the unknown ids.
    """

    query_ids: Vocabulary
    known_query_ids: Vocabulary
    items: Vocabulary
    unmatched: Unmatched = field(default_factory=dict)

    def record_unmatched(self, option: str, values: Iterable[str]) -> None:
        """Adds `values` to those of `option` that matched nothing."""
        if distinct := list(dict.fromkeys([*self.unmatched.get(option, []), *values])):
            self.unmatched[option] = distinct

    def make_item_mask(self, option: str, item_ids: list) -> np.ndarray:
        """Whether each of the model's items is among `item_ids`, the value of `option`."""
        indices = self._find_items(option, item_ids)
        return np.bincount(indices[indices != UNKNOWN], minlength=len(self.items)) > 0

    def align_lists(self, lists: ItemLists) -> tuple[InteractionTable, np.ndarray]:
        """The rows of `lists` by query and item index, and whether each query has a list.

        The table is sorted. Without timestamps in `lists`, each row's position is its timestamp.
        """
        dataset, table = lists.dataset, lists.dataset.table
        list_indices, query_lists = self._match_queries(lists)
        table = replace(
            table,
            users=list_indices[table.users],
            items=self._find_items(lists.option, dataset.item_ids)[table.items],
            partitions=None,
        )
        if not dataset.has_timestamps:
            table = replace(table, timestamps=np.arange(len(table), dtype=float))
        table = table.select_rows(table.items != UNKNOWN).sort()
        return table.select_users(query_lists), query_lists != UNKNOWN

    def _match_queries(self, lists: ItemLists) -> tuple[np.ndarray, np.ndarray]:
        """A list index for each user of `lists.dataset`, and one or UNKNOWN for each query."""
        query_ids, known_ids = self.query_ids, self.known_query_ids
        if not lists.has_keys:
            if len(lists) != len(query_ids):
                raise InputError(
                    f"There are {len(lists):,} lists in {lists.option}, for {len(query_ids):,} "
                    f"{query_ids.kind}s. Give one for each, or a dict by {query_ids.kind}."
                )
            return np.arange(len(lists), dtype=np.int32), np.arange(len(lists))
        keys = known_ids.select_ids(lists.dataset.user_ids)  # two spellings of an id share a list
        unknown_keys = (key for key in keys.ids if key not in known_ids and key not in query_ids)
        self.record_unmatched(lists.option, unknown_keys)
        return keys.find_indices(keys.ids), keys.find_indices(query_ids.ids)

    def _find_items(self, option: str, item_ids: Any) -> np.ndarray:
        indices, unknown_ids = self.items.look_up_ids(item_ids)
        self.record_unmatched(option, unknown_ids)
        return indices


def normalize_lists(value: Any) -> Any:
    """`value` as None, a `Dataset`, a mapping, or a list: of ids, or of lists of ids."""
    if value is None or isinstance(value, Dataset | Mapping):
        return value
    entries = list(value) if _is_collection(value) else [value]
    if hasattr(value, "to_dict") and any(map(_is_collection, entries)):  # a Series from a groupby
        return value.to_dict()
    return entries


def is_flat_list(value: Any) -> bool:
    """Whether `value`, a result of `normalize_lists`, is one list of ids."""
    return isinstance(value, list) and not any(map(_is_collection, value))


def _is_collection(value: Any) -> bool:
    return not isinstance(value, str | bytes) and isinstance(value, Iterable)
