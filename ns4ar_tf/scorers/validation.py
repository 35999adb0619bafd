"""Validates the scorer that a signal fitted, since the signal may be a plug-in."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.errors import InputError
from ns4ar_tf.scorers.base import DenseScorer
from ns4ar_tf.scorers.item_to_item import ItemToItem
from ns4ar_tf.scorers.per_item import PerItem

_FIELDS_BY_ITEM = ("scores", "matrix", "item_scale", "items", "pooling_weights")


def validate_scorer(name: str, scorer: Any, data: Interactions) -> Any:
    """The `scorer` that the signal `name` fitted on `data`, with the dtypes that ranking needs."""
    if not isinstance(scorer, PerItem | ItemToItem | DenseScorer):
        raise InputError(f"The signal {name} should fit a PerItem, an ItemToItem or Vectors.")
    if getattr(scorer, "event_name", None) not in (None, *data.event_names):
        raise InputError(f"The signal {name} reads an event type that the log does not have.")
    return _convert_fields(name, scorer, data)


def _convert_fields(name: str, scorer: Any, data: Interactions) -> Any:
    row_counts = dict.fromkeys(_FIELDS_BY_ITEM, data.n_items) | {"users": data.n_users}
    values = {}
    for key in (field.name for field in fields(scorer)):
        value = getattr(scorer, key)
        if isinstance(value, np.generic):
            values[key] = value.item()
        if key == "matrix" and value is not None:
            array = sparse.csr_array(value, dtype=np.float32)
        elif np.ndim(value):
            array = np.ascontiguousarray(value, np.float32)
        else:
            continue
        if array.shape[0] != row_counts.get(key, array.shape[0]):
            raise InputError(
                f"The signal {name} has {array.shape[0]} rows of {key}, not {row_counts[key]}."
            )
        if key == "matrix" and array.shape[1] != data.n_items:
            raise InputError(f"The signal {name} has {array.shape[1]} columns, not {data.n_items}.")
        if not np.isfinite(array.data if sparse.issparse(array) else array).all():
            raise InputError(f"The signal {name} has values in {key} that are not finite.")
        values[key] = array
    return replace(scorer, **values)
