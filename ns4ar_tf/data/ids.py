"""Normalises ids to text, and assigns their indices."""

import unicodedata
from collections.abc import Container, Iterable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from ns4ar_tf.errors import InputError


def normalize_id(value: Any) -> str:
    """7, 7.0 and " 7" are all "7", and "007" is another id."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return unicodedata.normalize("NFC", str(value).strip())
    if isinstance(value, float | np.floating):
        exact_below = 2.0 ** (np.finfo(type(value)).nmant + 1)
        if not (abs(float(value)) < exact_below and float(value).is_integer()):
            raise InputError(
                f"The id {value} is a fraction, missing, or too long for a float to hold. "
                "Pass ids as text or integers."
            )
    if isinstance(value, Decimal) and value.is_finite():  # a decimal column pads 100 with zeros
        return str(int(value)) if value == int(value) else f"{value:f}".rstrip("0")
    if value is None:
        raise InputError("An id is missing (None). Pass ids as text or integers.")
    return str(int(value)) if isinstance(value, Real) else str(value)  # type: ignore[call-overload]


def normalize_ids(values: Any) -> np.ndarray:
    """A caller's ids, or a single one, as an object array of text."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        values = [values]
    return np.array([normalize_id(value) for value in values], dtype=object)


def resolve_ids(values: Any, known: Container[str]) -> np.ndarray:
    """As `normalize_ids`, but "7.0" is "7" if only that is `known`: loading removes the .0."""
    return resolve_texts(normalize_ids(values), known)


def resolve_texts(ids: np.ndarray, known: Container[str]) -> np.ndarray:
    """`resolve_ids` for the normalised `ids` and `known`. It changes `ids` in place."""
    for index, text in enumerate(ids):
        if text not in known and (whole := text.removesuffix(".0")).isdigit() and whole in known:
            ids[index] = whole
    return ids


def are_integers(ids: Iterable) -> bool:
    return all(isinstance(value, Real) or _is_integral_decimal(value) for value in ids)


def _is_integral_decimal(value: Any) -> bool:
    return isinstance(value, Decimal) and value == value.to_integral_value()


def build_vocabulary(groups: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The distinct ids of all `groups`, and each group as indices into them.

    Shorter ids come first, so that ids which are numbers keep their numeric order.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    all_ids = np.concatenate(groups, dtype=object)
    texts = pa.array(all_ids, pa.large_string())
    keys = pc.utf8_length(texts).to_numpy() << 32
    keys |= pc.rank(texts, tiebreaker="dense").to_numpy().astype(np.int64)
    distinct_keys, indices = np.unique(keys, return_inverse=True)
    ids = np.empty(len(distinct_keys), object)
    ids[indices] = all_ids
    starts = np.cumsum([len(group) for group in groups[:-1]], dtype=int)
    return ids, np.split(indices.astype(np.int32), starts)


def are_canonical_integers(ids: Iterable[str]) -> bool:
    """Whether all of `ids` would come back the same from integers."""
    return all(text.removeprefix("-").isdecimal() and str(int(text)) == text for text in ids)
