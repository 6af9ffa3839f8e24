"""Gather `Stats` from the pipeline, the admission queue and the store."""

import time
from collections import Counter
from typing import NamedTuple

from hsgdet.graph_store.counters import read_counters
from hsgdet.graph_store.sightings.queries import count_by_state
from hsgdet.graph_store.sightings.sighting import SightingState
from hsgdet.graph_store.vocabulary.history import count_discovered_in_last_day
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.graph_store.worker_status import read_worker_status
from hsgdet.service.api.admission import AdmissionQueue
from hsgdet.service.catalog.progress import read_catalog_stats
from hsgdet.service.detection.pipeline import Pipeline
from hsgdet.service.inference.client import InferenceClient
from hsgdet.service.monitoring.stats import (
    BufferStats,
    Cap,
    CatalogStats,
    InferenceStats,
    ReembeddingStats,
    RequestStats,
    Stats,
    TrainingStats,
    WorkerStats,
)

_CACHE_SECONDS = 60  # only the count of the last day's classes changes without a new revision


class _StoreCounts(NamedTuple):
    revision: int
    read_at: float
    states: Counter[SightingState]
    totals: Counter[str]
    classes_today: int


class PipelineStatsReader:
    """Caches the store's counts until its revision changes, for at most `_CACHE_SECONDS`."""

    def __init__(self, pipeline: Pipeline, admission: AdmissionQueue) -> None:
        self._pipeline = pipeline
        self._admission = admission
        self._cached_counts: _StoreCounts | None = None

    def read_stats(self) -> Stats:
        pipeline = self._pipeline
        settings, process_metrics = pipeline.settings, pipeline.process_metrics
        pending, cache = pipeline.buffer.count_pending(), pipeline.vocabulary_cache
        # Once a client reads a `pending` of 0, it must be served the resulting vocabulary.
        vocabulary, head, training = cache.refresh(), cache.head, cache.training
        store_counts = self._read_store(pipeline.store, head.revision)
        waiting, totals = store_counts.states[SightingState.WAITING], store_counts.totals
        origins = Counter(c.origin for c in vocabulary.live_classes)
        status = read_worker_status(pipeline.store)
        catalog = read_catalog_stats(pipeline.store, vocabulary, pipeline.files, settings)
        caps = {
            "pending": (pending, settings.max_pending, process_metrics.unbuffered_count),
            "buffer_bytes": (pipeline.buffer.count_bytes(), settings.max_buffer_bytes, 0),
            "waiting": (waiting, settings.max_waiting, totals["dropped_waiting"]),
            "crops": (store_counts.states.total(), settings.max_crops, totals["dropped_crops"]),
            "classes_a_day": (
                store_counts.classes_today,
                settings.max_classes_a_day,
                totals["dropped_groups"],
            ),
        }
        return Stats(
            model=pipeline.files.model_id,
            store_id=f"{head.id}-{head.generation}",
            vocabulary_version=vocabulary.version,
            mode=head.mode,
            discovered_classes=origins["discovered"],
            user_classes=origins["user"],
            suggested_classes=len(vocabulary.listed_classes) - origins.total(),
            buffer=BufferStats(pending=pending, waiting=waiting),
            caps={name: Cap(used=u, limit=m, dropped=d) for name, (u, m, d) in caps.items()},
            worker=WorkerStats(
                healthy=status.is_healthy,
                error=status.cause,
                last_seen=status.last_seen,
                reembedding=status.reembedding and ReembeddingStats(**status.reembedding._asdict()),
                learned=totals["learned"],
                repeats=totals["repeats"],
                unreadable=totals["unreadable"],
            ),
            catalog=CatalogStats(**dict(catalog)),
            training=TrainingStats(
                pending=training.count_classes("pending"),
                failed=training.count_classes("failed"),
                adapted_classes=sum(status.is_adapted for status in training.classes.values()),
            ),
            inference=self.read_inference_stats(),
            requests=self.read_request_stats(),
        )

    def read_inference_stats(self) -> InferenceStats:
        batcher, process_metrics = self._pipeline.batcher, self._pipeline.process_metrics
        counters = batcher.runtime if isinstance(batcher.runtime, InferenceClient) else batcher
        return InferenceStats(
            runtime=batcher.runtime.backend,
            device=batcher.runtime.device,
            images=process_metrics.image_count,
            batches=counters.batch_count,
            slices=counters.slice_count,
            max_batch=counters.max_batch,
            detections=dict(process_metrics.detection_counts),
            seconds={"network": counters.inference_seconds, **process_metrics.stage_seconds},
        )

    def read_request_stats(self) -> RequestStats:
        admission = self._admission
        return RequestStats(
            in_progress=admission.in_progress,
            limit=admission.limit,
            refused=admission.rejected_count,
        )

    def _read_store(self, store: VocabularyStore, revision: int) -> _StoreCounts:
        store_counts, now = self._cached_counts, time.monotonic()
        if (
            not store_counts
            or store_counts.revision != revision
            or now > store_counts.read_at + _CACHE_SECONDS
        ):
            store_counts = self._cached_counts = _StoreCounts(
                revision,
                now,
                count_by_state(store),
                read_counters(store),
                count_discovered_in_last_day(store),
            )
        return store_counts
