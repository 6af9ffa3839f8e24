"""Import the jobs that releases up to 0.4 stored as files: `job.json` and `row-N.jsonl`."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Literal

from filelock import Timeout
from pydantic import AwareDatetime, BaseModel, Field

from hsgdet.graph_store.jobs.records import (
    OPEN_STATUSES,
    JobRecord,
    JobStatus,
    ResultRow,
    insert_jobs,
)
from hsgdet.graph_store.vocabulary.store import VocabularyStore
from hsgdet.service.jobs.job import JobDetails, build_unread_details
from hsgdet.service.jobs.results import encode_result_row
from hsgdet.service.jobs.scenes import JobDirectory, SceneStore
from hsgdet.service.options import MAX_SQL_INTEGER, DetectOptions
from hsgdet.service.output.report import read_json_lines
from hsgdet.service.settings import Settings

_JOBS_PER_TRANSACTION = 100
# A detection line of valid JSON can still lack a field, or not be an object.
_READ_ERRORS = (OSError, ValueError, LookupError, TypeError)
log = logging.getLogger(__name__)


class _StoredJob(JobDetails):
    filenames: list[str | None] = Field([])
    status: JobStatus
    error: str | None = None
    model: str = Field(pattern=r"^[^\x00]*$")
    vocabulary_version: int = Field(ge=1, le=MAX_SQL_INTEGER)
    created_at: AwareDatetime
    expires_at: AwareDatetime | None = None


class _StoredRecord(BaseModel):
    format: Literal[1]
    job: _StoredJob
    row_sizes: list[int]


def import_job_files(settings: Settings, store: VocabularyStore) -> None:
    """Move job records and results into `store`. A corrupt record becomes a failed job."""
    directories = [
        directory
        for directory in SceneStore(settings, store).list_unrecorded_directories()
        if directory.format_1_record_path.exists()
    ]
    expiry = datetime.now(UTC) + timedelta(hours=settings.job_hours)
    for start in range(0, len(directories), _JOBS_PER_TRANSACTION):
        with ExitStack() as locks:
            locked = []
            for directory in directories[start : start + _JOBS_PER_TRANSACTION]:
                with suppress(Timeout, FileNotFoundError):  # another process has this job
                    locks.enter_context(directory.create_lock())
                    if directory.format_1_record_path.exists():
                        locked.append(directory)
            generation = store.read_head().generation
            insert_jobs(store, [_read_job(directory, generation, expiry) for directory in locked])
            for directory in locked:
                for path in [directory.format_1_record_path, *directory.path.glob("row-*")]:
                    path.unlink()


def _read_job(
    directory: JobDirectory, generation: int, expiry: datetime
) -> tuple[JobRecord, list[ResultRow]]:
    """Return the job and its rows. `expiry` applies to a job that the import ends."""
    now = datetime.now(UTC)
    record = JobRecord(
        id=directory.job_id,
        model="",
        generation=generation,
        vocabulary_version=0,
        created_at=now,
        serviceable_at=now,
        scene_bytes=directory.get_scene_path().stat().st_size if directory.has_scene() else 0,
        details=build_unread_details(DetectOptions(), [None]).model_dump_json(),
    )
    path, rows = directory.format_1_record_path, []
    try:
        stored = _StoredRecord.model_validate_json(path.read_bytes())
        job = stored.job
        job.filenames = [job.image.filename]
        record = replace(
            record,
            model=job.model,
            vocabulary_version=job.vocabulary_version,
            created_at=job.created_at,
            details=job.model_dump_json(include=set(JobDetails.model_fields)),
        )
        for row_index, size in enumerate(stored.row_sizes):
            path = directory.path / f"row-{row_index}.jsonl"
            row = encode_result_row(list(read_json_lines(path)) if size else [])
            if row.detection_count != size:
                raise ValueError(f"it has {row.detection_count} detections, not {size}")
            rows.append(row)
    except _READ_ERRORS as error:
        log.warning("%s cannot be read: %s", path, type(error).__name__)
        message = f"the job's {path.name} is missing, empty or corrupt; submit the scene again"
        return replace(record, status="failed", error=message, expires_at=expiry), rows
    if job.status not in OPEN_STATUSES:
        expiry = job.expires_at or expiry
        return replace(record, status=job.status, error=job.error, expires_at=expiry), rows
    if (directory.path / "cancel").exists():
        return replace(record, status="cancelled", expires_at=expiry), rows
    return record, rows
