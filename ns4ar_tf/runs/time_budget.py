"""Divides `time_limit` among the stages of a run."""

import math
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from ns4ar_tf.evaluation.metrics import EvaluationSet
from ns4ar_tf.ranking.pipeline import RankingPipeline
from ns4ar_tf.utils.deadline import DeadlineExceededError, set_timeout

# Shares of the limit for ranking users: to fit weights, to validate and to test.
_RANKING_SHARE, _SHARE_PER_RANKING_PASS = 0.2, 0.05
_TIMED_USERS, _MIN_RANKED_USERS = 256, 1000
_FIXED_SECONDS = 1.5  # for the start of the process before the clock, and its exit
_REFIT_COST_FACTOR = 1.2  # a refit has more rows than the first fit had


@dataclass
class TimeBudget:
    """Admits an optional stage only if the time that is left also covers its refits.

    Without a limit it admits everything, so no result depends on the clock.

    Args:
        limit: The run's seconds, or None.
        start_time: The value of `time.monotonic` when the run began to read its data.
        refit_count: How often each signal is fitted again after validation.
        index_seconds: The time to reserve for building the item index.
    """

    limit: float | None = None
    start_time: float = field(default_factory=time.monotonic)
    refit_count: int = 0
    index_seconds: float = 0
    skipped: list[str] = field(default_factory=list)  # the stages that did not fit

    def __post_init__(self) -> None:
        # Deriving the later matrices and saving the run take about as long as reading did.
        self._save_seconds = _FIXED_SECONDS + time.monotonic() - self.start_time
        self._ranking_seconds = _RANKING_SHARE * (self.limit or 0)
        self._refit_seconds: dict[str, float] = {}  # by stage, for one refit

    @property
    def available_seconds(self) -> float:
        """What is left after all that the run is committed to."""
        if self.limit is None:
            return math.inf
        reserved = self._save_seconds + self._ranking_seconds + self.index_seconds
        reserved += self.refit_count * sum(self._refit_seconds.values())
        return self.start_time + self.limit - time.monotonic() - reserved

    def run_stage[Result](
        self,
        name: str,
        function: Callable[[float], Result],
        refit_share: float = 1,
        max_share: float = 1,
        min_seconds: float = 0,
        is_required: bool = False,
    ) -> Result | None:
        """The result of `function`, or None if there is no time for it.

        Args:
            name: Names the stage in `skipped`, and for `keep_reservations`.
            function: Takes its timeout in seconds. It is abandoned if it overruns that.
            refit_share: The cost of one refit, relative to that of `function`.
            max_share: The share of `available_seconds` that it and its refits may take.
            min_seconds: With a shorter timeout it is not started.
            is_required: Whether it runs to its end in any case.
        """
        refit_share *= _REFIT_COST_FACTOR
        timeout = max_share * self.available_seconds / (1 + self.refit_count * refit_share)
        start_time = time.monotonic()
        try:
            if timeout <= min_seconds and not is_required:
                raise DeadlineExceededError
            with set_timeout(math.inf if is_required else timeout):
                result = function(timeout)
        except DeadlineExceededError:
            self.skipped.append(name)
            return None
        self._refit_seconds[name] = refit_share * (time.monotonic() - start_time)
        return result

    def keep_reservations(self, names: Container[str]) -> None:
        """Releases the time for the refits of every stage that is not in `names`."""
        self._refit_seconds = {n: s for n, s in self._refit_seconds.items() if n in names}

    def get_refit_timeout(self, name: str) -> float:
        """The seconds for one refit of the stage `name`, which `start_refit` has begun."""
        return self._refit_seconds.get(name, 0) + max(self.available_seconds, 0)

    def start_refit(self) -> None:
        """Releases the time that was reserved for the refit that starts now."""
        self.refit_count = max(self.refit_count - 1, 0)

    def limit_users(self, users: EvaluationSet, pipeline: RankingPipeline) -> EvaluationSet:
        """The sample of `users` that one ranking pass of `pipeline` has time for."""
        if self.limit is None:
            return users
        start_time = time.monotonic()
        users.sample_users(_TIMED_USERS).compute_ranks(pipeline)
        seconds = _SHARE_PER_RANKING_PASS * self.limit
        self._ranking_seconds = max(self._ranking_seconds - seconds, 0)
        user_count = int(_TIMED_USERS * seconds / (time.monotonic() - start_time))
        return users.sample_users(max(user_count, _MIN_RANKED_USERS))
