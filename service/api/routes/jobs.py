"""`/jobs`."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Annotated

from anyio import to_thread
from fastapi import HTTPException, Query, Request, Response, status
from pydantic import BaseModel, Field

from hsgdet.graph_store.jobs.records import JobRecord, JobStatus, read_job_page
from hsgdet.model.imagery.errors import NotGeoreferencedError
from hsgdet.service.api.dependencies import (
    CurrentJobs,
    CurrentSettings,
    CurrentStore,
    CurrentVocabularyCache,
)
from hsgdet.service.api.disconnects import cancel_on_disconnect, iter_until_cancelled
from hsgdet.service.api.downloads import build_report_headers, stream_report_response
from hsgdet.service.api.routing import create_guarded_router
from hsgdet.service.api.uploads import UPLOAD_OR_URL_SCHEMA, UrlOptions, receive_images
from hsgdet.service.detection.filtering import build_detection_filter
from hsgdet.service.jobs.job import DetectionPage, Job
from hsgdet.service.jobs.manager import JobManager
from hsgdet.service.jobs.results import JobResults
from hsgdet.service.options import MAX_SQL_INTEGER, DetectOptions, FilterOptions
from hsgdet.service.output.formats import FORMATS, FormatName
from hsgdet.service.output.report import ImageReport, Report
from hsgdet.service.schemas import Detection
from hsgdet.service.vocabulary_cache import OutdatedVersionError, VocabularyCache

_MAX_MOSAIC_FILES = 512
router = create_guarded_router(prefix="/jobs")


class SubmitQuery(DetectOptions, UrlOptions):
    pass


class ListQuery(BaseModel):
    status: list[JobStatus] = Field([], description="Return only jobs of these statuses")
    offset: int = Field(0, ge=0, le=MAX_SQL_INTEGER, description="Skip this many of the newest")
    limit: int = Field(100, ge=1, le=1000)


class PageQuery(FilterOptions):
    offset: int = Field(0, ge=0, le=MAX_SQL_INTEGER)
    limit: int = Field(1000, ge=1, le=10_000)


class DownloadQuery(FilterOptions):
    format: FormatName = "json"


@router.post(
    "", status_code=status.HTTP_202_ACCEPTED, openapi_extra=UPLOAD_OR_URL_SCHEMA, name="submit"
)
async def submit_job(
    request: Request,
    response: Response,
    query: Annotated[SubmitQuery, Query()],
    jobs: CurrentJobs,
    settings: CurrentSettings,
) -> Job:
    """Run detection on one scene in the background. Several files are tiles of one mosaic."""
    options = DetectOptions.model_validate(query.model_dump())
    max_bytes = min(settings.max_scene_bytes, settings.max_job_bytes)
    async with (
        jobs.reserve_slot(),
        receive_images(
            request, max_bytes, _MAX_MOSAIC_FILES, query.url, settings.url_prefixes
        ) as uploads,
    ):
        job = await cancel_on_disconnect(request, jobs.submit_job(uploads, options))
    response.headers["Location"] = f"/jobs/{job.id}"
    return job


@router.get("")
def list_jobs(
    request: Request, response: Response, store: CurrentStore, query: Annotated[ListQuery, Query()]
) -> list[Job]:
    """The newest `limit` jobs, oldest first. The `Link` header has the page of older ones."""
    records = read_job_page(store, query.status, query.offset, query.limit + 1)
    if len(records) > query.limit:
        url = request.url.include_query_params(offset=query.offset + query.limit)
        response.headers["Link"] = f'</jobs?{url.query}>; rel="next"'
    return [Job.from_record(record) for record in reversed(records[: query.limit])]


@router.get("/{job_id}")
def get_job(job_id: str, jobs: CurrentJobs) -> Job:
    return Job.from_record(jobs.read_record(job_id))


@router.post("/{job_id}/cancel", name="cancel")
def cancel_job(job_id: str, jobs: CurrentJobs) -> Job:
    return jobs.cancel_job(job_id)


@router.delete("/{job_id}", status_code=status.HTTP_204_NO_CONTENT, name="delete")
def delete_job(job_id: str, jobs: CurrentJobs) -> None:
    """Cancel the job, and remove its scene and its results."""
    jobs.delete_job(job_id)


@router.get("/{job_id}/detections", name="detections")
async def list_job_detections(
    request: Request,
    job_id: str,
    jobs: CurrentJobs,
    store: CurrentStore,
    cache: CurrentVocabularyCache,
    query: Annotated[PageQuery, Query()],
) -> DetectionPage:
    """List detections in slice row order. A page never changes once it is full."""

    def read_page() -> DetectionPage:
        # The record is read first, so that a job reported as ended has all its rows.
        record, results = _read_scene_job(jobs, job_id), JobResults(store, job_id)
        if query.label or query.status:
            page, total = [], 0
            for total, detection in enumerate(_read_filtered(cache, record, results, query), 1):
                if query.offset < total <= query.offset + query.limit:
                    page.append(detection)
        else:
            page = list(islice(results.iter_detections(query.offset), query.limit))
            total = results.total
        end = query.offset + len(page)
        has_more = end < total or Job.from_record(record).is_open
        return DetectionPage(total=total, next_offset=end if has_more else None, detections=page)

    return await cancel_on_disconnect(request, to_thread.run_sync(read_page))


@router.get("/{job_id}/download", name="download")
async def download_job(
    request: Request,
    job_id: str,
    jobs: CurrentJobs,
    store: CurrentStore,
    cache: CurrentVocabularyCache,
    query: Annotated[DownloadQuery, Query()],
) -> Response:
    """All of a finished job's detections, as one file."""
    record, format_ = await to_thread.run_sync(_read_scene_job, jobs, job_id), FORMATS[query.format]
    job = Job.from_record(record)
    if job.status != "done":
        detail = f"the job is {job.status}, not done; /detections has its partial results"
        raise HTTPException(status.HTTP_409_CONFLICT, detail)
    if format_.needs_georeference and not job.is_on_map:
        raise NotGeoreferencedError

    def build_report(*, is_streamed: bool) -> Report:
        selected = _read_filtered(cache, record, JobResults(store, job_id), query)
        # Only the decoder process opens the scene, and it supplies the source.
        image = ImageReport(None, job.image, selected if is_streamed else list(selected))
        return Report(job.model, job.vocabulary_version, job.options, [image])

    async def build_response() -> Response:
        if not format_.is_single_image:
            return await to_thread.run_sync(
                lambda: stream_report_response(build_report(is_streamed=True), format_)
            )
        report = await to_thread.run_sync(partial(build_report, is_streamed=False))
        content = await jobs.render_report(job, report, query.format)
        return Response(content, 200, build_report_headers(report, format_), format_.media_type)

    return await cancel_on_disconnect(request, build_response())


def _read_scene_job(jobs: JobManager, job_id: str) -> JobRecord:
    if Job.from_record(record := jobs.read_record(job_id)).search:
        detail = "a search of kept imagery has no results of its own; query GET /detections"
        raise HTTPException(status.HTTP_409_CONFLICT, detail)
    return record


def _read_filtered(
    cache: VocabularyCache, record: JobRecord, results: JobResults, options: FilterOptions
) -> Iterator[Detection]:
    """Labels are resolved in the job's vocabulary version, which only a `label` filter loads."""
    if options.label and cache.refresh().generation != record.generation:
        raise OutdatedVersionError(
            "a restore discarded this job's vocabulary version; omit the `label` filter"
        )
    vocabulary = (
        cache.load_version(record.vocabulary_version, needs_adapter=False)
        if options.label
        else cache.current
    )
    is_selected = build_detection_filter(options, vocabulary)
    return filter(is_selected, iter_until_cancelled(results.iter_detections()))
