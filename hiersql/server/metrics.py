"""Prometheus metrics. With several workers, each writes to a shared directory, and any of them reports the total."""

import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

_DURATION_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """`shared_directory` must be the PROMETHEUS_MULTIPROC_DIR with which this process started, if it has one."""

    def __init__(self, shared_directory: Path | None = None) -> None:
        self._shared_directory = shared_directory
        self._registry = CollectorRegistry()
        own_registry = None if shared_directory else self._registry
        self._durations = Histogram(
            "hiersql_request_duration_seconds",
            "The time from a request's arrival at the application to its response.",
            ["route", "recommender", "status"],
            buckets=_DURATION_BUCKETS,
            registry=own_registry,
        )
        self._duration_by_labels: dict[tuple[str, str, int], Histogram] = {}
        self._reloads = Counter(
            "hiersql_reloads", "Attempts of a worker to load a new copy.", ["result"], registry=own_registry
        )
        for result in ("success", "failure"):
            self._reloads.labels(result)
        self._publication_time: Gauge | None = None
        if shared_directory:
            multiprocess.MultiProcessCollector(self._registry, str(shared_directory))
            (shared_directory / f"{os.getpid()}.pid").touch()

    def record_request(self, route: str, recommender: str, status: int, seconds: float) -> None:
        """Every label must come from a bounded set, and never from the request's text."""
        labels = (route, recommender, status)
        if (histogram := self._duration_by_labels.get(labels)) is None:
            histogram = self._duration_by_labels[labels] = self._durations.labels(*labels)
        histogram.observe(seconds)

    def record_reload(self, is_success: bool) -> None:
        self._reloads.labels("success" if is_success else "failure").inc()

    def set_publication_time(self, published_at: datetime) -> None:
        # A gauge that existed while this worker loads its first copy would lower the minimum to 0.
        self._publication_time = self._publication_time or Gauge(
            "hiersql_published_timestamp_seconds",
            "The publication time of the oldest copy that a worker serves.",
            multiprocess_mode="livemin",
            registry=None if self._shared_directory else self._registry,
        )
        self._publication_time.set(published_at.timestamp())

    def render(self) -> bytes:
        for pid_file in self._shared_directory.glob("*.pid") if self._shared_directory else ():
            if not psutil.pid_exists(int(pid_file.stem)):
                with suppress(FileNotFoundError):
                    multiprocess.mark_process_dead(int(pid_file.stem), str(self._shared_directory))
                    pid_file.unlink()
        return generate_latest(self._registry)
