"""Claim jobs and run them, one at a time in each server."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hsgdet.graph_store.catalog.errors import CatalogNotFoundError, CollectionFullError
from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.graph_store.jobs.queue import JobQueue, LeaseLostError
from hsgdet.graph_store.jobs.records import JobRecord, read_job, read_open_jobs
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.graph_store.vocabulary.store import UnknownVersionError
from hsgdet.model.errors import ModelError
from hsgdet.model.imagery.errors import ImageError
from hsgdet.service.background import BackgroundThread
from hsgdet.service.catalog.imagery_search import ImagerySearch
from hsgdet.service.detection.pipeline import Pipeline
from hsgdet.service.detection.scene_detector import DetectionProgress, DetectionTask
from hsgdet.service.inference.client import InferenceUnavailableError, is_runtime_ready
from hsgdet.service.jobs.eligibility import RESTORED_MESSAGE, JobEligibility
from hsgdet.service.jobs.job import JobDetails
from hsgdet.service.jobs.results import encode_result_row
from hsgdet.service.jobs.scene_process import (
    SCENE_PROCESS_ERRORS,
    borrow_scene_process,
    describe_process_error,
    scan_in_process,
)
from hsgdet.service.jobs.scene_worker import ScanRequest
from hsgdet.service.jobs.scenes import SceneStore
from hsgdet.service.schemas import CodedWarning
from hsgdet.service.vocabulary_cache import OutdatedVersionError

MAX_ATTEMPTS = 3
RETRY_SECONDS = 5.0
RENEWAL_SECONDS = 1.0
_POLL_SECONDS = 1.0
_JOB_ERRORS = (
    CatalogNotFoundError,
    CollectionFullError,
    ImageError,
    ModelError,
    OutdatedVersionError,
    UnknownVersionError,
)
log = logging.getLogger(__name__)


class _InterruptedError(Exception):
    """The server is shutting down, or the lease is lost."""


class _LeaseRenewer(BackgroundThread):
    """Renews a lease, and calls `interrupt` once it is lost or the server is stopping."""

    def __init__(
        self, queue: JobQueue, job_id: str, interrupt: Callable[[], None], shutdown: threading.Event
    ) -> None:
        super().__init__()
        self._queue = queue
        self._job_id = job_id
        self._interrupt = interrupt
        self._shutdown = shutdown

    def _run_loop(self) -> None:
        with suppress(LeaseLostError):
            while not self._shutdown.is_set():
                if self._stopping.wait(RENEWAL_SECONDS):
                    return
                with suppress(*TRANSIENT_STORE_ERRORS):
                    self._queue.renew_lease(self._job_id)
        self._interrupt()


class JobRunner(BackgroundThread):
    def __init__(
        self, pipeline: Pipeline, queue: JobQueue, scenes: SceneStore, eligibility: JobEligibility
    ) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._queue = queue
        self._scenes = scenes
        self._eligibility = eligibility
        self._submitted = threading.Event()

    def notify_submission(self) -> None:
        """Poll for a job at once."""
        self._submitted.set()

    def stop(self) -> None:
        super().stop()
        self._submitted.set()

    def _run_loop(self) -> None:
        while not self._stopping.is_set():
            try:
                open_jobs = read_open_jobs(self._pipeline.store)
                job_ids = [job.id for job in open_jobs if self._eligibility.can_run(job)]
                is_ready = is_runtime_ready(self._pipeline.batcher.runtime)
                if is_ready and job_ids and (record := self._queue.claim_job(job_ids)):
                    with suppress(LeaseLostError):
                        self._attempt_job(record)
                elif self._submitted.wait(_POLL_SECONDS):
                    self._submitted.clear()
            except Exception:
                log.exception("the job loop failed, and will retry")
                self._stopping.wait(RETRY_SECONDS)

    def _attempt_job(self, record: JobRecord) -> None:
        """Raises on a store outage. The job then resumes from its last row in the same attempt."""
        if record.attempt_count > MAX_ATTEMPTS:
            message = f"the server stopped during each of {MAX_ATTEMPTS} attempts; check its memory"
            return self._queue.finish_job(record.id, "failed", message)
        try:
            self._run_job(record)
        except (LeaseLostError, *TRANSIENT_STORE_ERRORS):
            raise
        except InferenceUnavailableError:
            self._queue.release_job(record.id, count_attempt=True)
            self._stopping.wait(_POLL_SECONDS)  # until the supervisor has marked the device as down
        except _JOB_ERRORS as error:
            self._queue.finish_job(record.id, "failed", str(error))
        except Exception as error:
            self._handle_failure(record, error)
        else:
            self._queue.finish_job(record.id, "done")

    def _handle_failure(self, record: JobRecord, error: Exception) -> None:
        if self._stopping.is_set():
            return self._queue.release_job(record.id, count_attempt=False)
        self._queue.renew_lease(record.id)  # a lost lease explains a killed process
        if not isinstance(error, SCENE_PROCESS_ERRORS):
            log.error("job %s failed", record.id, exc_info=error)
            return self._queue.finish_job(record.id, "failed", "the server's log has the cause")
        cause = describe_process_error(error)
        log.warning("an attempt at job %s failed: %s", record.id, cause)
        if read_job(self._pipeline.store, record.id).attempt_count < MAX_ATTEMPTS:
            return self._queue.release_job(record.id, count_attempt=True)
        message = f"{cause}, after {MAX_ATTEMPTS} attempts; save the scene as a tiled GeoTIFF"
        self._queue.finish_job(record.id, "failed", message)

    def _run_job(self, record: JobRecord) -> None:
        pipeline, details = self._pipeline, JobDetails.from_record(record)
        if details.search:
            return self._run_search(record, details)
        sources = self._scenes.get_directory(record.id).list_sources(details.filenames)
        max_pixels = pipeline.settings.max_scene_pixels
        with (
            borrow_scene_process() as process,
            _LeaseRenewer(self._queue, record.id, process.close, self._stopping),
        ):
            vocabulary = self._load_vocabulary(record)
            if not details.image.reading.slices:  # the decoder crashed at submission
                details = process.call("inspect_scene", sources, details.options, max_pixels)
            task = DetectionTask(
                details.options,
                vocabulary,
                max_pixels,
                tolerate_read_errors=True,
                adapter=pipeline.vocabulary_cache.load_adapter(vocabulary),
            )
            request = ScanRequest(
                pipeline.settings,
                pipeline.files,
                pipeline.files.fingerprint,
                pipeline.batcher.concurrency,
                sources,
                task,
                details.image,
            )
            for row in scan_in_process(process, request, pipeline.batcher):
                if row:
                    self._store_row(record, details, row.step)
                    for stage, seconds in row.stage_seconds.items():
                        pipeline.process_metrics.add_stage_seconds(stage, seconds)
                if self._stopping.is_set():
                    raise _InterruptedError
        if details.image.windows.failed and not details.image.windows.searched:
            raise ImageError("the image is truncated or corrupt; send the whole file")

    def _run_search(self, record: JobRecord, details: JobDetails) -> None:
        """It runs in this process, since the imagery is JPEGs that this service encoded."""
        interrupted, saved_at = threading.Event(), time.monotonic()
        with _LeaseRenewer(self._queue, record.id, interrupted.set, self._stopping):
            vocabulary = self._load_vocabulary(record)
            if not (adapter := self._pipeline.vocabulary_cache.load_adapter(vocabulary)):
                raise OutdatedVersionError("the adapter was erased; search again after training")
            renew_lease = partial(self._queue.renew_lease, record.id)
            search = ImagerySearch(self._pipeline, vocabulary, adapter, details, renew_lease)
            for _ in search.iter_steps():
                if interrupted.is_set() or self._stopping.is_set():
                    raise _InterruptedError
                if time.monotonic() > saved_at + RENEWAL_SECONDS:
                    self._queue.save_details(record.id, details.model_dump_json())
                    saved_at = time.monotonic()
            self._queue.save_details(record.id, details.model_dump_json())

    def _load_vocabulary(self, record: JobRecord) -> Vocabulary:
        cache = self._pipeline.vocabulary_cache
        if cache.refresh().generation == record.generation:
            vocabulary = cache.load_version(record.vocabulary_version)
            if vocabulary.generation == record.generation:
                return vocabulary
        raise OutdatedVersionError(RESTORED_MESSAGE)

    def _store_row(self, record: JobRecord, details: JobDetails, step: DetectionProgress) -> None:
        """After a crash a row is stored again, which the catalog and the worker ignore."""
        pipeline, summary = self._pipeline, step.summary
        if step.sightings or step.catalog_row:
            self._queue.renew_lease(record.id)  # a cancelled job must store nothing more
        pipeline.catalog_writer.store_steps([step], record.created_at)
        for code, text in zip(details.image.warning_codes, details.image.warnings, strict=True):
            summary.add_warning(CodedWarning(code, text))
        summary.add_warning(pipeline.publisher.publish(step.sightings, record.created_at))
        if details.options.learn:
            summary.add_warning(pipeline.publisher.check_worker())
        details.image = summary
        details.counts = Counter(details.counts) + Counter(d.label for d in step.detections)
        row = encode_result_row(step.detections)
        self._queue.append_result(record.id, row, details.model_dump_json())
        pipeline.process_metrics.increment_counters(detections=step.detections)
