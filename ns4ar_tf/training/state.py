"""The checkpoint from which an interrupted training resumes with identical results."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ns4ar_tf.backend import keras
from ns4ar_tf.persistence.checkpoints import read_checkpoint, write_checkpoint


@dataclass
class TrainingState:
    """Samplers have no random state: their draws follow from the seed, the epoch and the step."""

    history: list[dict[str, float]] = field(default_factory=list)  # one entry an epoch
    best_epoch: int = 0  # counted from 1
    best_score: float = -1.0  # on validation
    finished: bool = False
    averaged: list[np.ndarray] = field(default_factory=list)  # the encoder's weights
    best: list[np.ndarray] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """Spent on the epochs so far, their validation included."""
        return sum(entry["seconds/train"] + entry["seconds/validate"] for entry in self.history)

    def save(self, path: Path, model: keras.Model) -> None:
        """Write this state and the variables of `model` to `path`."""
        if self.finished:  # only the result is still needed
            arrays: dict[str, list[np.ndarray]] = {
                "averaged": [],
                "variables": [],
                "seed_states": [],
            }
        else:
            arrays = {
                "variables": [variable.numpy() for variable in _get_variables(model)],
                "seed_states": [variable.numpy() for variable in _get_seed_states(model)],
            }
        write_checkpoint(path, vars(self) | arrays)

    @classmethod
    def restore(cls, path: Path, model: keras.Model) -> TrainingState:
        """Read the state at `path`, and assign its variables to `model`."""
        state = read_checkpoint(path)
        groups = {"variables": _get_variables(model), "seed_states": _get_seed_states(model)}
        for name, variables in groups.items():
            if values := state.pop(name):
                for variable, value in zip(variables, values, strict=True):
                    variable.assign(value)
        return cls(**state)


def _get_variables(model: keras.Model) -> list[keras.Variable]:
    return [*model.encoder.weights, *model.sampler.weights, *model.optimizer.variables]


def _get_seed_states(model: keras.Model) -> list[keras.Variable]:
    """Of `Dropout` and its like. Keras counts them among the variables, but not the weights."""
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]
