"""Serializes interactions into a Keras JSON config: an encoder needs its graph to be rebuilt."""

import base64
import io
from typing import Any

from scipy import sparse

from ns4ar_tf.data.interactions import Interactions
from ns4ar_tf.errors import InputError

FORMAT = 1


def serialize_interactions(data: Interactions) -> dict[str, Any]:
    """Return the clicks and shown items of `data` as a JSON-serializable dict."""
    return {
        "format": FORMAT,
        "clicks": _encode_matrix(data.clicks),
        "shown": _encode_matrix(data.shown),
    }


def deserialize_interactions(config: dict[str, Any]) -> Interactions:
    """Rebuild the interactions from `config`, a result of `serialize_interactions`."""
    if config["format"] > FORMAT:
        raise InputError("A later release saved this Keras model. Upgrade ns4ar_tf.")
    return Interactions.from_matrices(
        _decode_matrix(config["clicks"]), _decode_matrix(config["shown"])
    )


def _encode_matrix(matrix: sparse.csr_array) -> str:
    buffer = io.BytesIO()
    sparse.save_npz(buffer, matrix)
    return base64.b64encode(buffer.getvalue()).decode()


def _decode_matrix(text: str) -> sparse.csr_array:
    return sparse.csr_array(sparse.load_npz(io.BytesIO(base64.b64decode(text))))
