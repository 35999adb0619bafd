"""The service's Prometheus metrics."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, values
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from ns4ar_tf.serving.http.reloader import RunReloader

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


class ServiceMetrics(Collector):
    """The counts of requests and lists, and the state of `reloader`."""

    def __init__(self, reloader: RunReloader) -> None:
        self._reloader, self._registry = reloader, CollectorRegistry()
        self.worker_index = 0
        self.requests = Counter(
            "ns4ar_requests", "Answered requests.", ["path", "status"], registry=self._registry
        )
        self.durations = Histogram(
            "ns4ar_request_duration_seconds",
            "The time from a request's headers to the end of its response.",
            ["path"],
            registry=self._registry,
            buckets=_BUCKET_SECONDS,
        )
        self.lists = Counter(
            "ns4ar_lists", "Lists that /recommend returned.", ["source"], registry=self._registry
        )
        self._registry.register(self)

    @contextmanager
    def share_counts(self) -> Iterator[None]:
        """Within the block, each forked worker reports the counts of all workers, past and present.

        Live workers need distinct values of `worker_index`. It names their files in place of the
        process id, so that the files do not multiply with each replacement of the workers.
        """
        with tempfile.TemporaryDirectory(prefix="ns4ar-metrics-") as directory:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = directory
            values.ValueClass = values.MultiProcessValue(lambda: self.worker_index)
            self._registry = CollectorRegistry()
            self._registry.register(self)
            MultiProcessCollector(self._registry)
            yield

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """The gauges of the served run."""
        run, is_stale = self._reloader.run, self._reloader.error_message is not None
        yield GaugeMetricFamily("ns4ar_model_version", "The served version.", run.version)
        yield GaugeMetricFamily(
            "ns4ar_model_load_timestamp_seconds", "When it was loaded.", run.load_time.timestamp()
        )
        yield GaugeMetricFamily("ns4ar_model_stale", "1 if its successor is unreadable.", is_stale)

    def format_text(self) -> bytes:
        """All metrics in Prometheus's text format."""
        return generate_latest(self._registry)
