"""Defaults of the softmax loss that follow from the data's size and from validation.

All settings of a preset trade sharpness for smoothness. That trade-off differs between data sets
more than anything else does, so the search changes them together.
"""

from collections.abc import Callable
from typing import Any

from ns4ar_tf.data.interactions import Interactions

type HyperparameterPreset = dict[str, Any]
_COMMON_SETTINGS = ("temperature", "half_rank", "popularity_power", "pool", "patience")
LIGHTGCN_SETTINGS = ("layers", "dim", "skip_layer_0", "initializer", "learning_rate", "averaging")
# From the sharpest to the smoothest.
HYPERPARAMETER_PRESETS: tuple[HyperparameterPreset, ...] = tuple(
    dict(zip((*_COMMON_SETTINGS, *LIGHTGCN_SETTINGS), values, strict=True))
    for values in (
        (0.10, 2, 0.8, 1024, 2, 2, 128, True, "svd", 0.04, 0.4),
        (0.15, 50, 0.6, 1024, 3, 2, 64, False, "normal", 0.025, 0.6),
        (0.24, 200, 0.6, 1024, 3, 2, 64, False, "normal", 0.025, 0.6),
        (0.40, 300, 0.4, 1024, 3, 2, 64, False, "normal", 0.025, 0.6),
    )
)
_LIMITS_WITH_SEQUENCES = {"dim": 64, "pool": 512}


def limit_preset_for_sequences(preset: HyperparameterPreset) -> HyperparameterPreset:
    """`preset` for a smaller graph model, whose weight is low next to sequence signals."""
    limits = _LIMITS_WITH_SEQUENCES.items()
    return preset | {name: min(preset[name], limit) for name, limit in limits if name in preset}


def select_initial_preset(data: Interactions, has_sequence_signals: bool = False) -> int:
    """The index of the preset to try first.

    Short histories need smoothing; long ones in a large catalogue support a low temperature.

    Args:
        data: The training clicks.
        has_sequence_signals: Whether the ensemble has any. Then the sharpest is usually best.
    """
    clicks_per_user = data.clicks.nnz / (data.activity > 0).sum()
    if clicks_per_user < 4:
        return 3
    if has_sequence_signals:
        return 0
    if clicks_per_user < 10:
        return 2
    return 0 if data.n_items > 20_000 else 1


def search_presets(start_index: int, validate: Callable[[int], float]) -> int:
    """The index of the best preset, by hill climbing on the validation score.

    Args:
        start_index: The index to try first.
        validate: Trains with the preset at an index, and returns its validation score.
    """
    best, best_score = start_index, validate(start_index)
    for direction in (1, -1):
        while 0 <= best + direction < len(HYPERPARAMETER_PRESETS):
            score = validate(best + direction)
            if score <= best_score:
                break
            best, best_score = best + direction, score
        if best != start_index:
            break
    return best
