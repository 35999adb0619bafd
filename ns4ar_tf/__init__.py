"""Graph recommenders in TensorFlow 2, trained with the NS4AR negative sampler.

Names are imported when first used: only training and exporting load TensorFlow.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ns4ar_tf.data import load as load
    from ns4ar_tf.data import simulate as simulate
    from ns4ar_tf.errors import InputError as InputError
    from ns4ar_tf.errors import UpdateRejectedError as UpdateRejectedError
    from ns4ar_tf.recommender import Recommender as Recommender

_MODULE_BY_NAME = {
    "load": "data",
    "simulate": "data",
    "InputError": "errors",
    "UpdateRejectedError": "errors",
    "Recommender": "recommender",
    "compare": "study.comparison",
    "tune": "study.tuning",
    "setting": "settings",
    "Sampler": "samplers.base",
    "Loss": "losses.base",
    "Encoder": "encoders.base",
    "Embeddings": "encoders.base",
    "Signal": "signals.base",
    "PerItem": "scorers.per_item",
    "ItemToItem": "scorers.item_to_item",
    "Vectors": "scorers.vectors",
    "SequenceSignal": "signals.trainable.sequence",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_MODULE_BY_NAME[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
