"""The weights that a later training of a signal starts from."""

from dataclasses import dataclass

import numpy as np

# Standard deviations of a table's rows at a warm start, relative to the validated table's.
_EXISTING_ROW_SCALE, _NEW_ROW_SCALE = 0.8, 0.01


@dataclass(frozen=True, eq=False)
class WarmStartState:
    """A Keras model's weights, its embedding tables first, and what validation chose for it."""

    weights: list[np.ndarray]
    epochs: int  # the epoch with the best validation score
    weight_stds: list[float]  # the standard deviation of each array at that epoch

    @classmethod
    def from_weights(cls, weights: list[np.ndarray], epochs: int) -> WarmStartState:
        """The state for the `weights` that validated best, after that many `epochs`."""
        return cls(weights, epochs, [float(array.std()) for array in weights])

    def get_epoch_count(self, fraction: float) -> int:
        """That `fraction` of `epochs`, rounded: at least 1, and at most `epochs`."""
        return min(self.epochs, max(1, round(self.epochs * fraction)))

    def resize_embeddings(self, row_counts: list[int]) -> list[np.ndarray]:
        """Initial weights whose embedding tables have `row_counts` rows.

        A table's norm increases in training, which lowers the effect of a step. Each warm start
        rescales it to the same standard deviation, so the hundredth update learns as the first did.
        """
        rng, tables = np.random.default_rng(0), []
        for table, std, row_count in zip(self.weights, self.weight_stds, row_counts, strict=False):
            resized = rng.standard_normal((row_count, table.shape[1]), np.float32)
            resized *= _NEW_ROW_SCALE * std
            resized[: len(table)] = table * (_EXISTING_ROW_SCALE * std / table.std())
            tables.append(resized)
        return [*tables, *self.weights[len(row_counts) :]]
