"""The mapping between the caller's ids and a model's indices."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ns4ar_tf.data.ids import are_canonical_integers, normalize_ids, resolve_texts
from ns4ar_tf.errors import InputError

UNKNOWN = -1
_MAX_FORMATTED_IDS = 3
# Scans for a small share of the ids take, together, less time than building the hash table does.
_MAX_SCANS, _MAX_SCANNED_SHARE = 4, 0.05


class UnknownIdError(InputError):
    """The model has no such user or item."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The ids of a model's users or items.

    Args:
        kind: "user" or "item".
        ids: The id of each index, as text.
        integers: Whether the caller's ids were integers, which `get_ids` then returns.
    """

    kind: str
    ids: np.ndarray
    integers: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, text: str) -> bool:
        return text in self._index_by_id

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return dict(zip(self.ids, range(len(self.ids)), strict=True))

    @cached_property
    def _scan_sizes(self) -> list[int]:
        return []

    def _get_index_map(self, texts: np.ndarray) -> dict[str, int]:
        """A map in which to look up `texts`. A command for a few users of millions only scans."""
        is_large = len(texts) >= _MAX_SCANNED_SHARE * len(self)
        if is_large or "_index_by_id" in vars(self) or len(self._scan_sizes) >= _MAX_SCANS:
            return self._index_by_id
        self._scan_sizes.append(len(texts))
        candidates = {*texts, *(text.removesuffix(".0") for text in texts)}
        indices = np.flatnonzero(np.fromiter(map(candidates.__contains__, self.ids), bool))
        return dict(zip(self.ids[indices], indices.tolist(), strict=True))

    @cached_property
    def _external_ids(self) -> np.ndarray:
        if not self.integers:
            return self.ids
        numbers = [int(text) for text in self.ids]
        fits_int64 = all(-(2**63) <= number < 2**63 for number in numbers)
        return np.array(numbers, np.int64 if fits_int64 else object)

    def add_ids(self, ids: np.ndarray) -> tuple[Vocabulary, np.ndarray]:
        """This vocabulary followed by the unknown ones of `ids`, and the indices of `ids` in it."""
        indices, unknown_ids = self.look_up_ids(ids)
        if not unknown_ids:
            return self, indices
        new_ids = np.array(list(dict.fromkeys(unknown_ids)), object)
        integers = self.integers and are_canonical_integers(new_ids)
        extended = Vocabulary(self.kind, np.concatenate([self.ids, new_ids]), integers)
        return extended, extended.get_indices(ids)

    def get_ids(self, indices: np.ndarray) -> np.ndarray:
        """The ids of `indices`, in the caller's type."""
        return self._external_ids[indices]

    def resolve_ids(self, ids: Any) -> np.ndarray:
        """The caller's `ids` as text, with the known ones spelled as they are stored."""
        texts = normalize_ids(ids)
        return resolve_texts(texts, self._get_index_map(texts))

    def select_ids(self, ids: Any) -> Vocabulary:
        """A vocabulary of just `ids`, known or not, with this one's spelling and id type."""
        texts = self.resolve_ids(ids)
        return Vocabulary(self.kind, texts, self.integers and are_canonical_integers(texts))

    def get_indices(self, ids: Any) -> np.ndarray:
        """The indices of `ids`. Raises `UnknownIdError` if any is unknown."""
        indices, unknown_ids = self.look_up_ids(ids)
        if unknown_ids:
            raise self.make_unknown_id_error(unknown_ids)
        return indices

    def find_indices(self, ids: Any) -> np.ndarray:
        """The indices of `ids`, with UNKNOWN for each unknown id."""
        return self.look_up_ids(ids)[0]

    def look_up_ids(self, ids: Any) -> tuple[np.ndarray, list[str]]:
        """`find_indices(ids)`, and the unknown ids as text."""
        texts = normalize_ids(ids)
        index_by_id = self._get_index_map(texts)
        texts = resolve_texts(texts, index_by_id)
        indices = np.array([index_by_id.get(text, UNKNOWN) for text in texts], np.int32)
        return indices, texts[indices == UNKNOWN].tolist()

    def make_unknown_id_error(self, unknown_ids: list[str], advice: str = "") -> UnknownIdError:
        """The error for `unknown_ids`, whose message ends with `advice`."""
        return UnknownIdError(
            f"Unknown {self.kind} {format_ids(unknown_ids)}; ids look like {self.ids[0]!r}.{advice}"
        )


def format_ids(ids: list[str]) -> str:
    """The first few `ids` and the number of the others, for a message."""
    omitted_count = len(ids) - _MAX_FORMATTED_IDS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(repr, ids[:_MAX_FORMATTED_IDS])) + suffix
