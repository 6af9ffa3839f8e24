"""The operations behind `/jobs`."""

import logging
import threading
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from anyio import Lock, to_thread
from starlette.datastructures import UploadFile

from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.graph_store.jobs.queue import EventBuilder, JobQueue
from hsgdet.graph_store.jobs.records import (
    JobNotFoundError,
    JobRecord,
    delete_jobs,
    insert_jobs,
    read_job,
    read_open_jobs,
)
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.imagery.errors import ImageError
from hsgdet.service.catalog.imagery_search import describe_new_search
from hsgdet.service.detection.filtering import build_detection_filter
from hsgdet.service.detection.pipeline import Pipeline
from hsgdet.service.disk import write_atomically
from hsgdet.service.jobs.eligibility import JobEligibility
from hsgdet.service.jobs.format_1 import import_job_files
from hsgdet.service.jobs.job import Job, JobDetails, build_unread_details
from hsgdet.service.jobs.maintenance import JobMaintenance
from hsgdet.service.jobs.runner import JobRunner
from hsgdet.service.jobs.scene_process import (
    SCENE_PROCESS_ERRORS,
    borrow_scene_process,
    describe_process_error,
)
from hsgdet.service.jobs.scenes import JOB_ID_PATTERN, JobDirectory, SceneStore
from hsgdet.service.options import DetectOptions
from hsgdet.service.output.formats import FormatName
from hsgdet.service.output.report import Report

log = logging.getLogger(__name__)


class TooManyJobsError(RuntimeError):
    """The open jobs are at `max_jobs`, or their scenes at `max_job_bytes`."""


class SceneUnavailableError(LookupError):
    """This server does not have a finished job's scene."""


class JobManager:
    def __init__(self, pipeline: Pipeline, build_event: EventBuilder | None = None) -> None:
        settings, store = pipeline.settings, pipeline.store
        self._pipeline, self._settings, self._store = pipeline, settings, store
        self._scenes = SceneStore(settings, store)
        self._queue = JobQueue(store, timedelta(hours=settings.job_hours), build_event)
        self._eligibility = JobEligibility(
            settings, self._scenes, pipeline.files.fingerprint, pipeline.batcher.runtime.device
        )
        self._runner = JobRunner(pipeline, self._queue, self._scenes, self._eligibility)
        self._upload_count = 0
        self._admission_lock = threading.Lock()
        # Requests use one decoder process at a time, which bounds their memory.
        self._decoder_lock = Lock()

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Import jobs that an earlier release stored as files, then run jobs during the block."""
        try:
            import_job_files(self._settings, self._store)
        except (OSError, *TRANSIENT_STORE_ERRORS) as error:
            log.warning("job files were not imported, and will be retried: %s", error)
        cache = self._pipeline.vocabulary_cache
        with self._runner, JobMaintenance(self._store, cache, self._queue, self._eligibility):
            yield

    @asynccontextmanager
    async def reserve_slot(self) -> AsyncIterator[None]:
        """Reserve one of `max_jobs` slots during an upload. Raises TooManyJobsError."""
        earlier_upload_count = self._upload_count
        self._upload_count += 1
        try:
            open_jobs = await to_thread.run_sync(read_open_jobs, self._store)
            if earlier_upload_count + len(open_jobs) >= (limit := self._settings.max_jobs):
                raise TooManyJobsError(f"{limit} jobs are open already; wait, or cancel one")
            yield
        finally:
            self._upload_count -= 1

    async def submit_job(self, uploads: Sequence[UploadFile], options: DetectOptions) -> Job:
        """Raises ImageError or UnknownLabelError at once, for a file or label that is invalid."""
        created_at, filenames = datetime.now(UTC), [upload.filename for upload in uploads]
        vocabulary = await to_thread.run_sync(self._resolve_vocabulary, options)
        with ExitStack() as stack:
            directory = await to_thread.run_sync(self._store_scene, stack, uploads)
            sources, max_pixels = directory.list_sources(filenames), self._settings.max_scene_pixels
            try:
                details = await self._call_decoder("inspect_scene", sources, options, max_pixels)
            except SCENE_PROCESS_ERRORS:  # the runner tries again, and reports the cause
                details = build_unread_details(options, filenames)
            record = await to_thread.run_sync(
                self._insert_job, directory, details, vocabulary, created_at
            )
        self._runner.notify_submission()
        return Job.from_record(record)

    async def submit_search(self, collection: str) -> Job:
        """Queue a search of the collection's kept imagery, unless an equal one is open."""
        vocabulary = await to_thread.run_sync(self._resolve_vocabulary, DetectOptions())
        details = await to_thread.run_sync(
            describe_new_search, self._pipeline, vocabulary, collection
        )
        for job in map(Job.from_record, await to_thread.run_sync(read_open_jobs, self._store)):
            is_same_search = job.search and job.options.collection == collection
            if is_same_search and job.vocabulary_version == vocabulary.version:
                return job
        directory = self._scenes.get_directory(uuid.uuid4().hex)  # it is never created
        async with self.reserve_slot():
            record = await to_thread.run_sync(
                self._insert_job, directory, details, vocabulary, datetime.now(UTC)
            )
        self._runner.notify_submission()
        return Job.from_record(record)

    def read_record(self, job_id: str) -> JobRecord:
        if not JOB_ID_PATTERN.fullmatch(job_id):
            raise JobNotFoundError
        return read_job(self._store, job_id)

    def cancel_job(self, job_id: str) -> Job:
        """End the job, and keep its partial results. Its runner stops within a second."""
        self._queue.abort_job(self.read_record(job_id).id, "cancelled")
        return Job.from_record(self.read_record(job_id))

    def delete_job(self, job_id: str) -> None:
        self.cancel_job(job_id)
        self._scenes.get_directory(job_id).remove()
        delete_jobs(self._store, [job_id])

    async def render_report(self, job: Job, report: Report, name: FormatName) -> bytes:
        """Serialize `report` in a format that needs the scene. Raises SceneUnavailableError."""
        directory = self._scenes.get_directory(job.id)
        if not directory.has_scene():
            raise SceneUnavailableError(
                f"format={name} needs the scene, which was evicted under HSGDET_MAX_JOB_BYTES "
                "or is on another server; the other formats do not need it"
            )
        sources, max_pixels = directory.list_sources(job.filenames), self._settings.max_scene_pixels
        try:
            return await self._call_decoder("render_report", report, sources, name, max_pixels)
        except SCENE_PROCESS_ERRORS as error:
            raise ImageError(f"{describe_process_error(error)}; use another format") from error

    async def _call_decoder(self, method: str, *arguments: object) -> Any:  # noqa: ANN401
        """Call a method of `SceneWorker`. Cancellation kills the process."""
        async with self._decoder_lock:
            with borrow_scene_process() as process:
                return await to_thread.run_sync(
                    process.call, method, *arguments, abandon_on_cancel=True
                )

    def _resolve_vocabulary(self, options: DetectOptions) -> Vocabulary:
        self._pipeline.vocabulary_cache.refresh()  # the cached one may predate a restore
        vocabulary = self._pipeline.resolve_vocabulary(options)
        build_detection_filter(options, vocabulary)
        return vocabulary

    def _store_scene(self, stack: ExitStack, uploads: Sequence[UploadFile]) -> JobDirectory:
        directory = stack.enter_context(self._scenes.create_directory())
        for index, upload in enumerate(uploads):
            write_atomically(directory.get_scene_path(index), upload.file)
        return directory

    def _insert_job(
        self,
        directory: JobDirectory,
        details: JobDetails,
        vocabulary: Vocabulary,
        created_at: datetime,
    ) -> JobRecord:
        paths = map(directory.get_scene_path, range(len(details.filenames)))
        record = JobRecord(
            id=directory.job_id,
            model=self._pipeline.files.model_id,
            device=self._eligibility.device,
            generation=vocabulary.generation,
            vocabulary_version=vocabulary.version,
            created_at=created_at,
            serviceable_at=self._queue.read_clock(),
            scene_bytes=sum(path.stat().st_size for path in paths),
            details=details.model_dump_json(),
        )
        with self._admission_lock:
            if not self._scenes.evict_scenes(record.scene_bytes):
                raise TooManyJobsError(
                    "with those of the open jobs, the scene is over the limit of "
                    f"{self._settings.max_job_bytes:,} bytes; wait, or cancel a job"
                )
            insert_jobs(self._store, [(record, [])])
        return record
