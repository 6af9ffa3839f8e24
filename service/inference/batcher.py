"""Dynamic batching of the slices of concurrent requests."""

import hashlib
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from cachetools import LRUCache, cached

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import ImageArray
from hsgdet.model.runtime.interface import RawOutputs, Runtime

DEFAULT_MAX_BATCH = {"cpu": 4, "cuda": 16}
_TILE_ELEMENTS = 768 * 768 * 3
_CACHED_SLICES = 32
CACHED_ADAPTERS = 3


class SliceRunner(Protocol):
    """A `Batcher`, or a wrapper around one."""

    concurrency: int
    """The number of slices of one scene that the runtime should run at once."""

    def submit(self, pixels: ImageArray, adapter: Adapter | None = None) -> Future[RawOutputs]:
        """Queue one (height, width, 3) slice for the network. Blocks while `adapter` loads."""


@dataclass(eq=False)
class _SliceRequest:
    pixels: ImageArray
    runtime: Runtime
    future: Future[RawOutputs] = field(default_factory=Future)
    submitted_at: float = field(default_factory=time.monotonic)


class Batcher:
    """Runs the network on its own threads.

    A batch is the oldest slice, and others of its shape and adapter.
    """

    def __init__(self, runtime: Runtime, max_batch: int | None, max_wait_seconds: float) -> None:
        self.runtime = runtime
        self.max_batch = max_batch or DEFAULT_MAX_BATCH[runtime.device]
        # On a CPU, a batch of full-size slices is no faster than one slice at a time.
        self.concurrency = runtime.concurrency * (self.max_batch if runtime.device == "cuda" else 1)
        self._load_runtime = cached(LRUCache(CACHED_ADAPTERS), condition=threading.Condition())(
            lambda adapter: runtime.with_adapter(adapter)
        )
        self.batch_count = 0
        self.slice_count = 0
        self.inference_seconds = 0.0
        self._max_wait = max_wait_seconds
        self._requests: list[_SliceRequest] = []
        self._condition = threading.Condition()
        self._closed = False
        self._selection_lock = threading.Lock()
        self._threads = [
            threading.Thread(target=self._run_loop, name="batcher", daemon=True)
            for _ in range(runtime.concurrency)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, pixels: ImageArray, adapter: Adapter | None = None) -> Future[RawOutputs]:
        request = _SliceRequest(pixels, self._load_runtime(adapter) if adapter else self.runtime)
        with self._condition:
            self._requests.append(request)
            self._condition.notify()
        return request.future

    def close(self) -> None:
        """Finish what was submitted, then stop."""
        with self._condition:
            self._closed = True
            self._condition.notify()
        for thread in self._threads:
            thread.join()

    def _run_loop(self) -> None:
        while requests := self._take_batch():
            self._run_batch(requests)

    def _take_batch(self) -> list[_SliceRequest]:
        with self._selection_lock, self._condition:
            self._condition.wait_for(lambda: self._requests or self._closed)
            if not self._requests:
                return []
            oldest = self._requests[0]

            def list_compatible() -> list[_SliceRequest]:
                return [
                    request
                    for request in self._requests
                    if request.pixels.shape == oldest.pixels.shape
                    and request.runtime is oldest.runtime
                ]

            capacity = self._compute_capacity(oldest.pixels.size)
            timeout = oldest.submitted_at + self._max_wait - time.monotonic()
            self._condition.wait_for(lambda: len(list_compatible()) >= capacity, timeout)
            batch = list_compatible()[:capacity]
            self._requests = [request for request in self._requests if request not in batch]
            return batch

    def _compute_capacity(self, element_count: int) -> int:
        """Return the batch size limit for slices of `element_count` values."""
        # Memory grows with a batch's pixels, so large slices go in smaller batches.
        capacity = self.max_batch * _TILE_ELEMENTS // element_count or 1
        if self.runtime.device == "cuda":
            capacity = 1 << capacity.bit_length() - 1  # a CUDA graph's size, so no row is wasted
        elif self.concurrency > 1:
            capacity = _TILE_ELEMENTS // element_count or 1  # more would leave other cores idle
        return min(capacity, self.max_batch)

    def _run_batch(self, requests: list[_SliceRequest]) -> None:
        start = time.perf_counter()
        slices = [request.pixels for request in requests]
        try:
            batch = np.stack(slices) if len(slices) > 1 else np.ascontiguousarray(slices[0])[None]
            batch_outputs = requests[0].runtime.run(batch)
        except Exception as error:
            if len(requests) == 1:
                requests[0].future.set_exception(error)
            else:
                # Retry individually, so that only the slice that caused the error fails.
                for request in requests:
                    self._run_batch([request])
            return
        with self._condition:
            self.batch_count += 1
            self.slice_count += len(requests)
            self.inference_seconds += time.perf_counter() - start
        for request, outputs in zip(requests, batch_outputs, strict=True):
            request.future.set_result(outputs)


class CachingBatcher:
    """Caches outputs, so that several scans of a scene need one forward pass per slice."""

    def __init__(self, batcher: Batcher) -> None:
        self.concurrency = batcher.concurrency
        self._batcher = batcher
        self._futures = LRUCache[object, Future[RawOutputs]](_CACHED_SLICES)

    def submit(self, pixels: ImageArray, adapter: Adapter | None = None) -> Future[RawOutputs]:
        key = adapter, pixels.shape, hashlib.sha256(pixels.data).digest()
        if key not in self._futures:
            self._futures[key] = self._batcher.submit(pixels, adapter)
        return self._futures[key]
