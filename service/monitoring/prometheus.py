"""Export the stats to Prometheus. They include the worker's, so one scrape covers both."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from hsgdet.service.monitoring.process_metrics import LATENCY_BUCKETS, ProcessMetrics
from hsgdet.service.monitoring.stats import InferenceStats, RequestStats, Stats, StatsReader

_STORE_TIMEOUT_SECONDS = 5  # Prometheus abandons a scrape after 10 s by default
log = logging.getLogger(__name__)


def create_registry(reader: StatsReader, metrics: ProcessMetrics) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StatsCollector(reader, metrics))
    return registry


class _StatsCollector(Collector):
    """Omits only the store's metrics if the store fails or does not respond."""

    def __init__(self, reader: StatsReader, metrics: ProcessMetrics) -> None:
        self._metrics = metrics
        self._reader = reader
        self._store_executor = ThreadPoolExecutor(1, "metrics")

    def collect(self) -> Iterator[Metric]:
        reader, stats = self._reader, self._try_read_stats()
        yield from _collect_requests(self._metrics)
        yield from _collect_process(reader.read_inference_stats(), reader.read_request_stats())
        yield GaugeMetricFamily(
            "hsgdet_store_up", "Whether the stores are reachable", stats is not None
        )
        if stats:
            yield from _collect_worker(stats)
            yield from _collect_store(stats)

    def _try_read_stats(self) -> Stats | None:
        future = self._store_executor.submit(self._reader.read_stats)
        try:
            return future.result(_STORE_TIMEOUT_SECONDS)
        except Exception as error:  # no store failure may fail the scrape
            future.cancel()
            log.warning("cannot read the store's metrics: %r", error)
            return None


def _collect_requests(metrics: ProcessMetrics) -> Iterator[Metric]:
    names, created_at = ["method", "route", "status"], metrics.created_at
    latency = HistogramMetricFamily("hsgdet_request_seconds", "Request latency", labels=names)
    for labels, counts, seconds in metrics.iter_request_histograms():
        buckets = list(zip(map(floatToGoString, LATENCY_BUCKETS), counts, strict=True))
        latency.add_metric(labels, buckets, seconds)
        label_values = dict(zip(names, labels, strict=True))
        latency.add_sample(f"{latency.name}_created", label_values, created_at)
    images = CounterMetricFamily(
        "hsgdet_images", "Images that /detect processed", metrics.image_count, created=created_at
    )
    detections = CounterMetricFamily("hsgdet_detections", "Detections returned", labels=["status"])
    for status, count in metrics.detection_counts.items():
        detections.add_metric([status], count, created_at)
    sightings = CounterMetricFamily(
        "hsgdet_sightings", "Sightings sent to the buffer", labels=["outcome"]
    )
    sightings.add_metric(["buffered"], metrics.buffered_count, created_at)
    sightings.add_metric(["dropped"], metrics.unbuffered_count, created_at)
    yield from (latency, images, detections, sightings)


def _collect_process(inference: InferenceStats, requests: RequestStats) -> Iterator[Metric]:
    for name, description, value in (
        ("requests_in_progress", "/detect requests queued or running", requests.in_progress),
        ("max_batch", "Maximum slices per batch", inference.max_batch),
    ):
        yield GaugeMetricFamily(f"hsgdet_{name}", description, value)
    for name, description, value in (
        ("batches", "Forward passes", inference.batches),
        ("slices", "Slices processed", inference.slices),
        ("requests_refused", "Requests rejected by a full queue", requests.refused),
    ):
        yield CounterMetricFamily(f"hsgdet_{name}", description, value)
    stages = CounterMetricFamily("hsgdet_stage_seconds", "Time in each stage", labels=["stage"])
    for stage, seconds in inference.seconds.items():
        stages.add_metric([stage], seconds)
    yield stages


def _collect_worker(stats: Stats) -> Iterator[Metric]:
    worker = stats.worker
    yield GaugeMetricFamily(
        "hsgdet_worker_up", "Whether a worker is running and able to learn", worker.healthy
    )
    yield GaugeMetricFamily(
        "hsgdet_reembedding_remaining",
        "Sightings that are not yet embedded with the new weights",
        worker.reembedding.total - worker.reembedding.done if worker.reembedding else 0,
    )
    for name, description, value in (
        ("learned", "Distinct objects that the worker has indexed", worker.learned),
        ("repeats", "Sightings of an object that was already known", worker.repeats),
        ("unreadable", "Buffer entries dropped as invalid", worker.unreadable),
    ):
        yield CounterMetricFamily(f"hsgdet_worker_{name}", description, value)


def _collect_store(stats: Stats) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "hsgdet_vocabulary_version", "The latest version", stats.vocabulary_version
    )
    for name, description, value in (
        ("training_pending", "Classes that wait for adapter training", stats.training.pending),
        ("training_failed", "Classes whose last training failed", stats.training.failed),
        ("adapted_classes", "Classes that the adapter detects", stats.training.adapted_classes),
    ):
        yield GaugeMetricFamily(f"hsgdet_{name}", description, value)
    classes = GaugeMetricFamily("hsgdet_classes", "Classes added while serving", labels=["kind"])
    classes.add_metric(["discovered"], stats.discovered_classes)
    classes.add_metric(["user"], stats.user_classes)
    classes.add_metric(["suggested"], stats.suggested_classes)
    used = GaugeMetricFamily("hsgdet_cap_used", "Current usage of a cap", labels=["cap"])
    limit = GaugeMetricFamily("hsgdet_cap_limit", "The limit of a cap", labels=["cap"])
    dropped = CounterMetricFamily("hsgdet_cap_dropped", "Items dropped at a cap", labels=["cap"])
    for name, cap in stats.caps.items():
        used.add_metric([name], cap.used)
        limit.add_metric([name], cap.limit)
        dropped.add_metric([name], cap.dropped)
    yield from (classes, used, limit, dropped)
