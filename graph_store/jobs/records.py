"""Insert, read and delete jobs and their results."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from sqlalchemy import func, select

from hsgdet.graph_store.database import Database
from hsgdet.graph_store.jobs.tables import job_results, jobs

FinalStatus = Literal["done", "failed", "cancelled"]
JobStatus = Literal["queued", "running", FinalStatus]
OPEN_STATUSES = ("queued", "running")
_EXPIRY_BATCH_SIZE = 500


class JobNotFoundError(LookupError):
    def __init__(self) -> None:
        super().__init__("there is no such job; it may have expired")


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """A row of the `jobs` table, which documents the fields."""

    id: str
    status: JobStatus = "queued"
    error: str | None = None
    model: str
    device: str | None = None
    generation: int
    vocabulary_version: int
    created_at: datetime
    expires_at: datetime | None = None
    serviceable_at: datetime
    attempt_count: int = 0
    lease_owner: str | None = None
    lease_expires_at: datetime | None = None
    scene_bytes: int
    details: str


class ResultRow(NamedTuple):
    detection_count: int
    payload: bytes


class KeptScene(NamedTuple):
    job_id: str
    status: JobStatus
    byte_count: int


def insert_jobs(
    database: Database, new_jobs: Iterable[tuple[JobRecord, Iterable[ResultRow]]]
) -> None:
    """Insert each job with its result rows, all in one transaction."""
    with database.begin() as connection:
        for record, rows in new_jobs:
            connection.execute(jobs.insert(), asdict(record))
            for row_index, row in enumerate(rows):
                key = {"job_id": record.id, "row_index": row_index}
                connection.execute(job_results.insert(), key | row._asdict())


def read_job(database: Database, job_id: str) -> JobRecord:
    with database.connect() as connection:
        if row := connection.execute(select(jobs).filter_by(id=job_id)).mappings().first():
            return JobRecord(**row)
    raise JobNotFoundError


def has_job(database: Database, job_id: str) -> bool:
    with database.connect() as connection:
        return connection.scalar(select(jobs.c.id).filter_by(id=job_id)) is not None


def read_job_page(
    database: Database, statuses: Collection[JobStatus], offset: int, limit: int
) -> list[JobRecord]:
    """Return jobs, newest first. Empty `statuses` selects all."""
    query = select(jobs).where(jobs.c.status.in_(statuses)) if statuses else select(jobs)
    query = query.order_by(jobs.c.created_at.desc(), jobs.c.id).offset(offset).limit(limit)
    with database.connect() as connection:
        return [JobRecord(**row) for row in connection.execute(query).mappings()]


def read_open_jobs(database: Database) -> list[JobRecord]:
    query = select(jobs).where(jobs.c.status.in_(OPEN_STATUSES))
    with database.connect() as connection:
        return [JobRecord(**row) for row in connection.execute(query).mappings()]


def read_expired_job_ids(database: Database, now: datetime) -> list[str]:
    query = select(jobs.c.id).where(jobs.c.expires_at < now).limit(_EXPIRY_BATCH_SIZE)
    with database.connect() as connection:
        return list(connection.scalars(query))


def delete_jobs(database: Database, job_ids: Collection[str]) -> None:
    with database.begin() as connection:
        connection.execute(jobs.delete().where(jobs.c.id.in_(job_ids)))
        connection.execute(job_results.delete().where(job_results.c.job_id.in_(job_ids)))


def read_result_counts(database: Database, job_id: str) -> list[int]:
    """Return the number of detections in each stored row."""
    query = select(job_results.c.detection_count).filter_by(job_id=job_id).order_by("row_index")
    with database.connect() as connection:
        return list(connection.scalars(query))


def read_result_payload(database: Database, job_id: str, row_index: int) -> bytes:
    query = select(job_results.c.payload).filter_by(job_id=job_id, row_index=row_index)
    with database.connect() as connection:
        if (payload := connection.scalar(query)) is None:
            raise JobNotFoundError
        return payload


def sum_scene_bytes(database: Database) -> int:
    with database.connect() as connection:
        return int(connection.scalar(select(func.sum(jobs.c.scene_bytes))) or 0)


def read_kept_scenes(database: Database) -> list[KeptScene]:
    """Return an entry for every job, oldest first. That of an evicted scene has 0 bytes."""
    query = select(jobs.c.id, jobs.c.status, jobs.c.scene_bytes).order_by(jobs.c.created_at)
    with database.connect() as connection:
        return [KeptScene(*row) for row in connection.execute(query)]


def mark_scene_evicted(database: Database, job_id: str) -> None:
    with database.begin() as connection:
        connection.execute(jobs.update().filter_by(id=job_id).values(scene_bytes=0))
