"""The reference time and the time scales of a log, from which decay rates are taken."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ns4ar_tf.data.events import Events
from ns4ar_tf.data.interactions import Interactions

_MIN_MEAN_LIFE_SECONDS, _MEAN_LIFE_STEP = 60, 3
_PRIOR_COUNT = 0.3  # a pseudo-count for each item, so that the logarithm is finite


@dataclass(frozen=True, eq=False)
class Timeline:
    """Of `data`, which has timestamps.

    Positions in different users' histories do not compare, so there an age counts from the user's
    own latest event.
    """

    data: Interactions

    @cached_property
    def reference_time(self) -> float | None:
        """The latest click's date, but for a few outliers. None if the times are positions."""
        return self._clicks.current_time if self._clicks.has_unix_timestamps else None

    @cached_property
    def recent_span(self) -> float:
        """The age of the oldest among the latest tenth of the clicks."""
        ages = self._clicks.get_ages(self.reference_time)
        span = np.quantile(ages, 0.1) or ages[ages > 0].min(initial=ages.max())
        return float(span) or 1.0

    @property
    def mean_lives(self) -> list[float]:
        """A geometric grid from a minute to the log's span, nearest to `recent_span` / 3 first."""
        shortest = 1 / 3 if self.reference_time is None else _MIN_MEAN_LIFE_SECONDS
        longest = max(np.quantile(self._clicks.get_ages(self.reference_time), 0.99), shortest)
        step_count = int(np.log(longest / shortest) / np.log(_MEAN_LIFE_STEP)) + 1
        grid = shortest * float(_MEAN_LIFE_STEP) ** np.arange(step_count + 1)
        return sorted(grid.tolist(), key=lambda life: abs(np.log(3 * life / self.recent_span)))

    def compute_log_counts(self, event_type: int, mean_life: float) -> np.ndarray:
        """[items]: the logarithm of the events of `event_type`, decayed by age and `mean_life`."""

        def count_events(data: Interactions) -> np.ndarray:
            events = data.get_events(event_type)
            weights = np.nan_to_num(np.exp(-events.get_ages(self.reference_time) / mean_life))
            if not data.repeats:
                weights *= events.is_first
            return np.bincount(events.items, weights, data.n_items)

        return np.log(_PRIOR_COUNT + self.data.count_by_item(count_events)).astype(np.float32)

    @property
    def _clicks(self) -> Events:
        assert self.data.events is not None
        return self.data.events
