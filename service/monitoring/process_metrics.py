"""The metrics of a server's processes. Labels never contain class names or user input."""

import threading
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http import HTTPMethod
from typing import Literal, get_args

import numpy as np

from hsgdet.service.ipc.shared_memory import SharedMemory
from hsgdet.service.schemas import Detection, Status

Stage = Literal["read", "merge", "label", "sightings", "buffer", "answer"]
LATENCY_BUCKETS = (0.01, 0.05, 0.1, 0.2, 0.35, 0.5, 1, 2, 5, 10, 30, 120, float("inf"))
DETECT_ROUTE = "POST", "/detect"
"""The only route that several processes serve."""
_MAX_LATENCY_SAMPLES = 4096
_STATUS_CLASS_COUNT = 6
_COUNTER_NAMES = ("images", "buffered", "unbuffered", *get_args(Status), *get_args(Stage))
# For each hundred of the status code: the count in each bucket, and then the sum of seconds.
_HISTOGRAM_SHAPE = _STATUS_CLASS_COUNT, len(LATENCY_BUCKETS) + 1
_PROCESS_ROW = np.dtype(
    [
        *((name, float) for name in _COUNTER_NAMES),
        ("detect_histogram", float, _HISTOGRAM_SHAPE),
        ("latencies", float, _MAX_LATENCY_SAMPLES),  # a ring buffer
        ("latency_count", np.int64),
    ]
)


class ProcessMetrics:
    """Each process writes its own row of `memory`, and reads the sum of all rows.

    A restarted process continues its predecessor's row, so no total decreases.
    """

    def __init__(self, memory: SharedMemory | None = None) -> None:
        memory = memory or SharedMemory()
        self.created_at = time.time()
        self._rows = memory.open_table("metrics", _PROCESS_ROW)
        self._row = self._rows[memory.process_index]
        self._lock = threading.Lock()
        self._histograms = defaultdict[tuple[str, str], np.ndarray](
            lambda: np.zeros(_HISTOGRAM_SHAPE), {DETECT_ROUTE: self._row["detect_histogram"]}
        )
        self._taken_latency_counts = self._rows["latency_count"].copy()

    @property
    def image_count(self) -> int:
        return int(self._rows["images"].sum())

    @property
    def buffered_count(self) -> int:
        return int(self._rows["buffered"].sum())

    @property
    def unbuffered_count(self) -> int:
        return int(self._rows["unbuffered"].sum())

    @property
    def detection_counts(self) -> dict[str, int]:
        return {status: int(self._rows[status].sum()) for status in get_args(Status)}

    @property
    def stage_seconds(self) -> dict[str, float]:
        return {stage: float(self._rows[stage].sum()) for stage in get_args(Stage)}

    def increment_counters(
        self,
        images: int = 0,
        buffered: int = 0,
        unbuffered: int = 0,
        detections: Iterable[Detection] = (),
    ) -> None:
        counts: Counter[str] = Counter(detection.status for detection in detections)
        counts.update(images=images, buffered=buffered, unbuffered=unbuffered)
        with self._lock:
            for name, count in counts.items():
                self._row[name] += count

    def add_stage_seconds(self, name: Stage, seconds: float) -> None:
        with self._lock:
            self._row[name] += seconds

    @contextmanager
    def time_stage(self, name: Stage) -> Iterator[None]:
        """Add the block's thread CPU time to stage `name`."""
        start = time.thread_time()
        yield
        self.add_stage_seconds(name, time.thread_time() - start)

    def observe_request(self, method: str, route: str, status: int, seconds: float) -> None:
        method = method if method in HTTPMethod.__members__ else "other"
        with self._lock:
            histogram = self._histograms[method, route][status // 100]
            histogram[bisect_left(LATENCY_BUCKETS, seconds)] += 1
            histogram[-1] += seconds
            if (method, route) == DETECT_ROUTE and status == 200:
                self._row["latencies"][self._row["latency_count"] % _MAX_LATENCY_SAMPLES] = seconds
                self._row["latency_count"] += 1

    def iter_request_histograms(self) -> Iterator[tuple[list[str], list[float], float]]:
        """Yield each [method, route, status class], its cumulative counts, and its seconds."""
        with self._lock:
            histograms = {key: histogram.copy() for key, histogram in self._histograms.items()}
        histograms[DETECT_ROUTE] = self._rows["detect_histogram"].sum(axis=0)
        for key, by_status in histograms.items():
            for status_class, histogram in enumerate(by_status):
                if histogram.any():
                    counts = histogram[:-1].cumsum().tolist()
                    yield [*key, f"{status_class}xx"], counts, float(histogram[-1])

    def take_detect_latencies(self) -> list[float]:
        """Return the seconds of the successful `/detect` requests since the previous call."""
        starts, ends = self._taken_latency_counts, self._rows["latency_count"].copy()
        self._taken_latency_counts = ends
        return [
            float(ring[index % _MAX_LATENCY_SAMPLES])
            for ring, start, end in zip(self._rows["latencies"], starts, ends, strict=True)
            for index in range(max(start, end - _MAX_LATENCY_SAMPLES), end)
        ]
