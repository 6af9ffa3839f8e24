"""Periodic maintenance of jobs. Apart from a rare directory scan, it reads only indexed rows."""

import logging
import time
from datetime import UTC, datetime

from hsgdet.graph_store.jobs.queue import JobQueue
from hsgdet.graph_store.jobs.records import delete_jobs, read_expired_job_ids, read_open_jobs
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.service.background import BackgroundThread
from hsgdet.service.jobs.eligibility import JobEligibility
from hsgdet.service.jobs.format_1 import import_job_files
from hsgdet.service.vocabulary_cache import VocabularyCache

POLL_SECONDS = 2.0
_CLEANUP_INTERVAL_SECONDS = 300
log = logging.getLogger(__name__)


class JobMaintenance(BackgroundThread):
    def __init__(
        self,
        store: VocabularyStore,
        vocabulary_cache: VocabularyCache,
        queue: JobQueue,
        eligibility: JobEligibility,
    ) -> None:
        super().__init__()
        self._store = store
        self._vocabulary_cache = vocabulary_cache
        self._queue = queue
        self._eligibility = eligibility
        self._scenes = eligibility.scenes
        self._connected_at: datetime | None = None

    def review_open_jobs(self) -> None:
        """Mark the jobs that this server can run, and fail those that no server will."""
        if not (open_jobs := read_open_jobs(self._store)):
            return
        now, runnable_ids = self._queue.read_clock(), []
        # After an outage or a start, the other servers need time to mark their jobs.
        self._connected_at = self._connected_at or now
        for job in open_jobs:
            if self._eligibility.can_run(job):
                runnable_ids.append(job.id)
                continue
            unserviceable_for = now - max(job.serviceable_at, self._connected_at)
            vocabulary = self._vocabulary_cache.current
            if reason := self._eligibility.find_failure(job, vocabulary, unserviceable_for):
                self._queue.abort_job(job.id, "failed", reason)
        if runnable_ids:
            self._queue.mark_serviceable(runnable_ids)

    def remove_expired_jobs(self) -> None:
        while job_ids := read_expired_job_ids(self._store, datetime.now(UTC)):
            for job_id in job_ids:
                self._scenes.get_directory(job_id).remove()
            delete_jobs(self._store, job_ids)

    def delete_orphaned_files(self) -> None:
        import_job_files(self._eligibility.settings, self._store)
        self._scenes.remove_orphans()
        self._scenes.evict_scenes()

    def _run_loop(self) -> None:
        next_cleanup_at = 0.0
        while not self._stopping.wait(POLL_SECONDS):
            try:
                self.review_open_jobs()
                self.remove_expired_jobs()
                if time.monotonic() > next_cleanup_at:
                    next_cleanup_at = time.monotonic() + _CLEANUP_INTERVAL_SECONDS
                    self.delete_orphaned_files()
            except Exception as error:  # the polling thread must survive any error
                self._connected_at = None
                log.warning("job maintenance failed, and will retry: %s", error)
