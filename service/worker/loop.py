"""The worker loop: read the buffer, learn, commit, and only then acknowledge."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from copy import copy

import cv2

from hsgdet.graph_store.buffer import Buffer
from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS, DatabaseValueError, StoreError
from hsgdet.graph_store.sightings.index import IndexFactory, create_local_index
from hsgdet.graph_store.sightings.sighting import BufferEntry, Sighting
from hsgdet.graph_store.vocabulary.store import StaleWriteError, VocabularyStore
from hsgdet.graph_store.weights_lock import WeightsLock
from hsgdet.graph_store.worker_status import Progress
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.clip.files import find_clip_directory
from hsgdet.model.errors import ModelError
from hsgdet.service.adapters.scheduling import run_training_thread
from hsgdet.service.catalog.relabelling import RelabellingThread
from hsgdet.service.inference.loading import limit_library_threads
from hsgdet.service.settings import Settings
from hsgdet.service.sightings.context_crops import validate_sighting
from hsgdet.service.sightings.embedder import build_lazy_embedder
from hsgdet.service.stores import lock_weights, open_stores
from hsgdet.service.worker.budget import ClipBudget
from hsgdet.service.worker.clip_embedder import ClipCropEmbedder, create_large_embedder
from hsgdet.service.worker.heartbeat import Heartbeat
from hsgdet.service.worker.learner import VocabularyLearner
from hsgdet.service.worker.name_verification import LargeEmbedder
from hsgdet.service.worker.reembedding import reembed_store
from hsgdet.service.worker.verification import CropEmbedder

_MAX_BATCH_SIZE = 64
_IDLE_SECONDS = 0.2
RETRY_SECONDS = 5
_NICENESS = 3  # two fifths of a busy core, so that learning keeps up under constant load
_DATA_ERRORS = (ArithmeticError, LookupError, ValueError, DatabaseValueError, cv2.error)
_EXPECTED_ERRORS = (*TRANSIENT_STORE_ERRORS, ModelError, OSError, StoreError)
log = logging.getLogger(__name__)


class Worker:
    """Its constructor re-embeds a store that has other weights' embeddings."""

    def __init__(
        self,
        settings: Settings,
        files: ModelFiles,
        store: VocabularyStore,
        buffer: Buffer,
        clip_embedder: CropEmbedder,
        *,
        large_embedder: LargeEmbedder | None = None,
        create_index: IndexFactory = create_local_index,
        on_progress: Callable[[Progress], object] = lambda _: None,
    ) -> None:
        self._settings = settings
        self._files = files
        self._store = store
        self._buffer = buffer
        self._clip_embedder = clip_embedder
        self._large_embedder = large_embedder
        self._create_index = create_index
        self._on_progress = on_progress
        self._embed = build_lazy_embedder(files, settings.cache_dir)
        self._budget = ClipBudget(settings.clip_crops_per_tile)
        self._learner: VocabularyLearner | None = None
        self._batch_size = _MAX_BATCH_SIZE
        self._generation = store.read_head().generation
        reembed_store(store, files.fingerprint, self._embed, on_progress)

    def process_batch(self) -> int:
        """Process one batch, and return its size."""
        if (generation := self._store.read_head().generation) != self._generation:
            # A restore can change the weights.
            reembed_store(self._store, self._files.fingerprint, self._embed, self._on_progress)
            self._generation = generation
        if not (entries := self._buffer.read(self._batch_size)):
            return 0
        try:
            self._learn_with_bisection(list(entries.values()))
        except StaleWriteError:
            # User edits have priority. A smaller batch is more likely to commit between them.
            self._batch_size = max(1, len(entries) // 2)
        else:
            self._buffer.acknowledge(list(entries))
            self._batch_size = min(_MAX_BATCH_SIZE, 2 * self._batch_size)
        return len(entries)

    def _learn_with_bisection(self, payloads: list[bytes]) -> None:
        """Process `payloads`, bisecting on a data error to isolate the invalid entry."""
        try:
            self._learn(payloads)
        except (*TRANSIENT_STORE_ERRORS, ModelError):
            raise
        except _DATA_ERRORS:
            if len(payloads) > 1:
                self._learn_with_bisection(payloads[: len(payloads) // 2])
                self._learn_with_bisection(payloads[len(payloads) // 2 :])
                return
            # If an empty batch also fails, the entry is not the cause, and stays buffered.
            self._learn([], failed=1)
            log.exception("dropped a buffer entry that cannot be learned")

    def _learn(self, payloads: list[bytes], failed: int = 0) -> None:
        # A learner holds uncommitted state, so it is discarded on any failure.
        learner, self._learner = self._learner, None
        if learner is None or learner.head != self._store.read_head():
            learner = VocabularyLearner(
                self._settings,
                self._files,
                self._store,
                self._clip_embedder,
                self._create_index,
                copy(self._budget),
                self._large_embedder,
            )
        sightings = self._parse_entries(payloads)
        learner.process_sightings(sightings, unreadable=failed + len(payloads) - len(sightings))
        self._learner, self._budget = learner, copy(learner.budget)

    def _parse_entries(self, payloads: Iterable[bytes]) -> list[Sighting]:
        sightings = []
        for payload in payloads:
            try:
                entry = BufferEntry.model_validate_json(payload)
                validate_sighting(entry.sighting)
            except ValueError:
                log.warning("dropped a buffer entry of %d bytes that cannot be read", len(payload))
                continue
            is_current = entry.fingerprint == self._files.fingerprint
            sightings.append(entry.sighting if is_current else self._embed(entry.sighting))
        return sightings


def run_worker(settings: Settings) -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with (
        lock_weights(settings) as weights_lock,
        limit_library_threads(),
        run_training_thread(settings),
    ):
        # Requests have CPU priority over discovery. Training starts earlier, to share equally.
        if hasattr(os, "nice"):
            os.nice(_NICENESS)
        loop = WorkerLoop(settings, weights_lock)
        signal.signal(signal.SIGTERM, lambda *_: loop.stopping.set())
        loop.run()


class _StopRequestedError(Exception):
    """Ends a re-embedding at a checkpoint."""


class WorkerLoop:
    """Runs a `Worker` until `stopping` is set. It retries after any error, and reports it."""

    def __init__(self, settings: Settings, weights_lock: WeightsLock) -> None:
        self.stopping = threading.Event()
        self._settings = settings
        self._weights_lock = weights_lock
        self._files = ModelFiles.find(settings.model)
        self._store, self._buffer = open_stores(settings, self._files)
        self._clip_embedder = ClipCropEmbedder(settings)
        self._large_embedder = create_large_embedder(settings)
        self._heartbeat = Heartbeat(self._store)
        self._worker: Worker | None = None
        self._has_clip_files = False

    def run(self) -> None:
        log.info("the worker is ready")
        relabelling = RelabellingThread(self._store, self._files, self._settings)
        with closing(self._store), self._heartbeat, relabelling:
            delay_seconds = 0.0
            while not self.stopping.wait(delay_seconds):
                delay_seconds = self._run_iteration()

    def _run_iteration(self) -> float:
        """Return the number of seconds to wait before the next iteration."""
        self._heartbeat.record_attempt()
        try:
            processed_count = self._process_batch()
        except _StopRequestedError:
            return 0
        except Exception as error:
            self._heartbeat.record_failure(error)
            if isinstance(error, StoreError):
                self._worker = None  # a new one undoes another worker's re-embedding
            log.warning(
                "sightings stay in the buffer; retrying in %s s: %s",
                RETRY_SECONDS,
                error,
                exc_info=not isinstance(error, _EXPECTED_ERRORS),
            )
            return RETRY_SECONDS
        self._heartbeat.record_success()
        return 0 if processed_count else _IDLE_SECONDS

    def _process_batch(self) -> int:
        self._weights_lock.verify()
        self._worker = self._worker or Worker(
            self._settings,
            self._files,
            self._store,
            self._buffer,
            self._clip_embedder,
            large_embedder=self._large_embedder,
            on_progress=self._report_progress,
        )
        # Report missing files before the first cluster needs them. A frozen store never does.
        if not self._has_clip_files and self._store.read_head().mode != "frozen":
            find_clip_directory(download=False)
            self._has_clip_files = True
        return self._worker.process_batch()

    def _report_progress(self, progress: Progress) -> None:
        if self.stopping.is_set():
            raise _StopRequestedError
        self._weights_lock.verify()
        self._heartbeat.record_progress(progress)
