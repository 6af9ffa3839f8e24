"""The last 30 minutes of this server's statistics, for the dashboard's charts."""

import time
from collections import deque
from contextlib import suppress

import numpy as np
from pydantic import BaseModel, Field

from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.service.background import BackgroundThread
from hsgdet.service.monitoring.process_metrics import ProcessMetrics
from hsgdet.service.monitoring.stats import Stats, StatsReader

_PERIOD_SECONDS = 3
_MAX_SAMPLES = 600


class Sample(BaseModel):
    """A latency or a fraction is null if the interval had no observations."""

    time: float = Field(description="Seconds since 1970")
    tiles_a_second: float = Field(description="Images that /detect answered")
    slices_a_second: float = Field(description="Network inputs; an image takes one or more")
    latency_p50: float | None
    latency_p95: float | None
    batch_fill: float | None
    unknown_share: float | None
    queue: int
    pending: int
    waiting: int
    added_classes: int


class Timeline(BackgroundThread):
    """Samples the stats periodically, except while the store is unavailable."""

    def __init__(self, reader: StatsReader, process_metrics: ProcessMetrics) -> None:
        super().__init__()
        self._reader = reader
        self._process_metrics = process_metrics
        self._samples: deque[Sample] = deque(maxlen=_MAX_SAMPLES)
        self._last: tuple[float, Stats] | None = None

    def get_samples_after(self, timestamp: float) -> list[Sample]:
        return [sample for sample in self._samples.copy() if sample.time > timestamp]

    def _take_sample(self) -> None:
        now, new = time.time(), self._reader.read_stats()
        if self._last:
            previous_time, old = self._last
            seconds = self._process_metrics.take_detect_latencies()
            self._samples.append(_build_sample(old, new, now, now - previous_time, seconds))
        self._last = now, new

    def _run_loop(self) -> None:
        while not self._stopping.is_set():
            with suppress(*TRANSIENT_STORE_ERRORS):
                self._take_sample()
            self._stopping.wait(_PERIOD_SECONDS)


def _build_sample(
    old: Stats, new: Stats, now: float, interval_seconds: float, seconds: list[float]
) -> Sample:
    before, after = old.inference, new.inference
    slices, capacity = (
        after.slices - before.slices,
        (after.batches - before.batches) * after.max_batch,
    )
    detection_counts = {
        status: n - before.detections[status] for status, n in after.detections.items()
    }
    median, p95 = np.percentile(seconds, [50, 95]).tolist() if seconds else (None, None)
    return Sample(
        time=now,
        tiles_a_second=(after.images - before.images) / interval_seconds,
        slices_a_second=slices / interval_seconds,
        latency_p50=median,
        latency_p95=p95,
        batch_fill=slices / capacity if capacity else None,
        unknown_share=detection_counts["unknown"] / sum(detection_counts.values())
        if any(detection_counts.values())
        else None,
        queue=new.requests.in_progress,
        pending=new.buffer.pending,
        waiting=new.buffer.waiting,
        added_classes=new.discovered_classes + new.user_classes,
    )
