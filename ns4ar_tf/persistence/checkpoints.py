"""The file format of a training checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ns4ar_tf.persistence import archives, migrations

FORMAT = 2
# By stored name, the attribute of the training state.
_VALUES = {
    "history": "history",
    "best_epoch": "best_epoch",
    "best_score": "best_score",
    "finished": "finished",
}
_ARRAY_LISTS = {
    "averaged": "averaged",
    "best": "best",
    "variable": "variables",
    "seed": "seed_states",
}


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    """Save `state`, which has each attribute of this module's tables and no other, at `path`."""
    if mismatched := state.keys() ^ {*_VALUES.values(), *_ARRAY_LISTS.values()}:
        raise TypeError(f"The training state and its schema differ in {mismatched}.")
    content = {name: state[attribute] for name, attribute in _VALUES.items()}
    for name, attribute in _ARRAY_LISTS.items():
        content |= {f"{name}_{i}": np.asarray(array) for i, array in enumerate(state[attribute])}
    archives.write_archive(path, FORMAT, content)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Invert `write_checkpoint` for `path`."""
    content = migrations.migrate_checkpoint(*archives.read_archive(path, FORMAT))

    def get_arrays(name: str) -> Sequence[np.ndarray]:
        count = sum(key.removeprefix(f"{name}_").isdigit() for key in content)
        return [content[f"{name}_{i}"] for i in range(count)]

    state = {attribute: content[name] for name, attribute in _VALUES.items()}
    return state | {attribute: get_arrays(name) for name, attribute in _ARRAY_LISTS.items()}
