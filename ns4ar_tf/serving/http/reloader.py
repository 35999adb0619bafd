"""Loads the served run, and loads it again when it is replaced."""

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from ns4ar_tf.serving.explain import explain_score
from ns4ar_tf.serving.handler import RequestHandler
from ns4ar_tf.serving.options import RELATIONS, RecommendOptions, SimilarOptions
from ns4ar_tf.utils.progress import logger

POLL_INTERVAL_SECONDS = 0.5
MAX_RETRY_INTERVAL_SECONDS = 10.0


@dataclass(frozen=True)
class ServedRun:
    """One version of a run, in memory.

    Args:
        handler: Answers its requests. It must not map a file that another program can write to.
        version: Its number in the run's history.
        load_time: When it was loaded.
    """

    handler: RequestHandler
    version: int
    load_time: datetime = field(default_factory=lambda: datetime.now(UTC))


class RunReloader:
    """Holds the latest `run` that could be loaded, and the `error_message` of any later one.

    Args:
        load_run: Loads the run.
        get_file_versions: Returns a value that changes when the run is replaced.
    """

    def __init__(
        self, load_run: Callable[[], ServedRun], get_file_versions: Callable[[], Any]
    ) -> None:
        self._load_run, self._get_file_versions = load_run, get_file_versions
        self.error_message: str | None = None
        self.poll_interval = POLL_INTERVAL_SECONDS  # doubles after each failed load
        self._replace_run()

    def poll_run(self) -> bool:
        """Loads the run if it was replaced. Returns whether `run` or `error_message` changed."""
        previous_message = self.error_message
        try:
            if not previous_message and self._get_file_versions() == self._file_versions:
                return False
            self._replace_run()
        except Exception as error:  # the loaded version keeps serving after any failure
            self.error_message = str(error) or type(error).__name__
            self.poll_interval = min(2 * self.poll_interval, MAX_RETRY_INTERVAL_SECONDS)
            if self.error_message == previous_message:
                return False
            logger.warning("Still serving the earlier run: %s", self.error_message)
        else:
            self.error_message, self.poll_interval = None, POLL_INTERVAL_SECONDS
            logger.info("Now serving version %d of the run.", self.run.version)
            gc.collect()  # the earlier model has reference cycles, and requests trigger no pass
        return True

    def watch_run(self, stop_event: threading.Event) -> None:
        """Calls `poll_run` at each `poll_interval`, until `stop_event` is set."""
        while not stop_event.wait(self.poll_interval):
            self.poll_run()

    def _replace_run(self) -> None:
        file_versions = self._get_file_versions()  # first, to detect a replacement during the load
        run = self._load_run()
        _warm_up_handler(run.handler)
        self.run, self._file_versions = run, file_versions


def _warm_up_handler(handler: RequestHandler) -> None:
    """Builds the lookup tables and compiles the kernels, so that no request waits for them."""
    model = handler.model
    users, items = model.users.ids[[0, -1]], [model.items.ids[0]]
    caps = [f"{column}:1" for column in model.item_table.columns] if model.item_table else []
    rule_sets: list[dict[str, Any]] = [{}, {"candidates": items}, {"max_per": caps}]
    for rules in rule_sets:
        list(handler.recommend(RecommendOptions(users, histories=[items, items], **rules)).batches)
    cold_histories: Any = [[]] * 10  # a vocabulary builds no hash table for fewer ids
    list(handler.recommend(RecommendOptions(histories=cold_histories, fallback=True)).batches)
    for relation in RELATIONS:
        list(handler.find_similar(SimilarOptions(items * 2, relation=relation)).batches)
    for item in model.items.ids[~model.removed_item_mask][:1]:
        explain_score(model, handler.schema, users[0], item)
