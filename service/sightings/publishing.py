"""Publish sightings to the buffer, and warn the client if they will not be learned."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from hsgdet.graph_store.buffer import Buffer, BufferFullError, BufferSize
from hsgdet.graph_store.editing.purge import read_purge_times
from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.graph_store.sightings.sighting import BufferEntry, Sighting
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.graph_store.worker_status import read_worker_status
from hsgdet.model.artifact import ModelFiles
from hsgdet.service.monitoring.process_metrics import ProcessMetrics
from hsgdet.service.schemas import CodedWarning
from hsgdet.service.settings import Settings
from hsgdet.service.vocabulary_cache import VocabularyCache

STATUS_CACHE_SECONDS = 1.0
WORKER_START_SECONDS = 120.0
"""For this long after the server starts, a missing worker causes no warning."""
# Clients look for "were not learned", which appears only if the sightings are not in the buffer.
_BUFFER_OUTAGE_WARNING = CodedWarning(
    "buffer_unavailable", "unknown objects were not learned: the buffer cannot be reached"
)
_BUFFER_FULL_WARNING = CodedWarning(
    "buffer_full", "unknown objects were not learned: the buffer is full; check the worker"
)
_STORE_OUTAGE_WARNING = CodedWarning(
    "database_unavailable",
    "not learned yet: the database cannot be reached, so the cached vocabulary was used, "
    "and unknown objects wait in the buffer",
)
# The cause can name the server's files, so only /stats gives it.
_WORKER_WARNING = CodedWarning(
    "worker_unhealthy",
    "not learned yet: the worker is stopped or failing, and unknown objects wait in the buffer; "
    "worker.error in /stats has the cause",
)
log = logging.getLogger(__name__)


class SightingPublisher:
    def __init__(
        self,
        settings: Settings,
        files: ModelFiles,
        store: VocabularyStore,
        buffer: Buffer,
        vocabulary_cache: VocabularyCache,
        process_metrics: ProcessMetrics,
    ) -> None:
        self._settings = settings
        self._files = files
        self._store = store
        self._buffer = buffer
        self._vocabulary_cache = vocabulary_cache
        self._process_metrics = process_metrics
        self._purge_times: dict[str, datetime] = {}
        """As of the last push, so that a job on a purged source pushes at most one more row."""
        self._created_at = time.monotonic()
        self._worker_checked_at = -STATUS_CACHE_SECONDS
        self._worker_warning: CodedWarning | None = None

    def publish(
        self, sightings: Sequence[Sighting], accepted_at: datetime | None = None
    ) -> CodedWarning | None:
        """Push `sightings` to the buffer. Return a warning if it is full; raise on an outage.

        Args:
            accepted_at: when the request or job arrived. It becomes each sighting's `seen_at`, so
                that a later purge of the source also applies to work that was in progress.
        """
        if accepted_at:
            sightings = [s.model_copy(update={"seen_at": accepted_at}) for s in sightings]
        if not (sightings := [s for s in sightings if not s.is_purged(self._purge_times)]):
            return None
        entries = (BufferEntry(fingerprint=self._files.fingerprint, sighting=s) for s in sightings)
        limit = BufferSize(self._settings.max_pending, self._settings.max_buffer_bytes)
        try:
            with self._process_metrics.time_stage("buffer"):
                self._buffer.push([entry.model_dump_json().encode() for entry in entries], limit)
        except BufferFullError:
            self._process_metrics.increment_counters(unbuffered=len(sightings))
            return _BUFFER_FULL_WARNING
        self._process_metrics.increment_counters(buffered=len(sightings))
        self._remove_purged(sightings)
        return None

    def try_publish(
        self, sightings: Sequence[Sighting], accepted_at: datetime | None = None
    ) -> CodedWarning | None:
        """Like `publish`, but an outage is returned as a warning, so detection still succeeds."""
        try:
            warning = self.publish(sightings, accepted_at)
        except TRANSIENT_STORE_ERRORS as error:
            self._process_metrics.increment_counters(unbuffered=len(sightings))
            log.warning("could not write to the buffer: %s", type(error).__name__)
            return _BUFFER_OUTAGE_WARNING
        return warning or (None if self._vocabulary_cache.is_fresh else _STORE_OUTAGE_WARNING)

    def check_worker(self) -> CodedWarning | None:
        """Return a warning if no healthy worker drains the buffer."""
        now = time.monotonic()
        if now > self._worker_checked_at + STATUS_CACHE_SECONDS and self._vocabulary_cache.is_fresh:
            self._worker_checked_at = now
            with suppress(*TRANSIENT_STORE_ERRORS):
                status = read_worker_status(self._store)
                is_starting = (
                    not status.is_running and now < self._created_at + WORKER_START_SECONDS
                )
                self._worker_warning = None if status.is_healthy or is_starting else _WORKER_WARNING
        return self._worker_warning

    def _remove_purged(self, sightings: Sequence[Sighting]) -> None:
        """Run after the push, so that a concurrent purge either finds the entries or is found here.

        The worker never stores such entries, which also covers a database outage.
        """
        if self._vocabulary_cache.is_fresh:
            with suppress(*TRANSIENT_STORE_ERRORS):
                self._purge_times = purge_times = read_purge_times(self._store)
                for source in {s.source for s in sightings if s.is_purged(purge_times)}:
                    self._buffer.remove_source(source, purge_times[source])
