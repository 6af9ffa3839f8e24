"""State changes of open jobs. A lease gives one server the right to write a job's progress."""

import uuid
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta

from sqlalchemy import ColumnElement, Connection, case, func, select

from hsgdet.graph_store.clock import read_database_clock
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.jobs.records import OPEN_STATUSES, FinalStatus, JobRecord, ResultRow
from hsgdet.graph_store.jobs.tables import job_results, jobs
from hsgdet.graph_store.webhooks.outbox import EventContent, insert_event

LEASE_SECONDS = 10.0
EventBuilder = Callable[[JobRecord], EventContent]
"""Builds the webhook event that is stored in the transaction that ends a job."""
_IS_OPEN = jobs.c.status.in_(OPEN_STATUSES)
_NO_LEASE = {"lease_owner": None, "lease_expires_at": None}


class LeaseLostError(RuntimeError):
    """The job was cancelled, deleted, restored or claimed by another server."""


class JobQueue:
    """One server's handle on the queue. It runs at most one job at a time."""

    def __init__(
        self, database: Database, retention: timedelta, build_event: EventBuilder | None = None
    ) -> None:
        self._database = database
        self._retention = retention
        self._build_event = build_event
        self._owner = uuid.uuid4().hex

    def claim_job(self, job_ids: Collection[str]) -> JobRecord | None:
        """Lease the oldest of `job_ids` that no other server holds.

        Claiming a job that this server already holds does not count as another attempt.
        """
        is_held = jobs.c.lease_owner == self._owner
        with self._database.begin() as connection:
            now = read_database_clock(connection)
            is_free = jobs.c.lease_owner.is_(None) | (jobs.c.lease_expires_at < now)
            # SQLite has no row locks, and runs the whole statement under its write lock.
            oldest = (
                select(jobs.c.id)
                .where(jobs.c.id.in_(job_ids), _IS_OPEN, is_free | is_held)
                .order_by(jobs.c.created_at)
                .limit(1)
                .with_for_update(skip_locked=True)
                .correlate(None)
            )
            claim = jobs.update().values(
                status="running",
                lease_owner=self._owner,
                lease_expires_at=now + timedelta(seconds=LEASE_SECONDS),
                attempt_count=jobs.c.attempt_count + case((is_held, 0), else_=1),
            )
            claim = claim.where(jobs.c.id == oldest.scalar_subquery()).returning(jobs)
            row = connection.execute(claim).mappings().first()
        return JobRecord(**row) if row else None

    def renew_lease(self, job_id: str) -> None:
        """Raises LeaseLostError."""
        with self._database.begin() as connection:
            expiry = read_database_clock(connection) + timedelta(seconds=LEASE_SECONDS)
            self._update_leased_job(connection, job_id, lease_expires_at=expiry)

    def append_result(self, job_id: str, row: ResultRow, details: str) -> None:
        """Store `row` and `details` atomically. Raises LeaseLostError."""
        with self._database.begin() as connection:
            self._update_leased_job(connection, job_id, details=details, attempt_count=1)
            row_index = connection.scalar(
                select(func.count()).select_from(job_results).filter_by(job_id=job_id)
            )
            key = {"job_id": job_id, "row_index": row_index}
            connection.execute(job_results.insert(), key | row._asdict())

    def save_details(self, job_id: str, details: str) -> None:
        """Store the progress of a job that has no result rows. Raises LeaseLostError."""
        with self._database.begin() as connection:
            self._update_leased_job(connection, job_id, details=details, attempt_count=1)

    def release_job(self, job_id: str, *, count_attempt: bool) -> None:
        """Return a job to the queue, with its progress. Raises LeaseLostError."""
        attempt_count = jobs.c.attempt_count - int(not count_attempt)
        with self._database.begin() as connection:
            self._update_leased_job(
                connection, job_id, status="queued", attempt_count=attempt_count, **_NO_LEASE
            )

    def finish_job(self, job_id: str, status: FinalStatus, error: str | None = None) -> None:
        """End a job, unless this server has lost its lease."""
        self._end_job(job_id, jobs.c.lease_owner == self._owner, status, error)

    def abort_job(self, job_id: str, status: FinalStatus, error: str | None = None) -> None:
        """End a job if it is open, and revoke any server's lease."""
        self._end_job(job_id, _IS_OPEN, status, error)

    def mark_serviceable(self, job_ids: Collection[str]) -> None:
        """Record that a running server is able to run `job_ids`."""
        with self._database.begin() as connection:
            unlocked = select(jobs.c.id).where(jobs.c.id.in_(job_ids)).correlate(None)
            # Waiting for row locks could deadlock with another server's update.
            is_unlocked = jobs.c.id.in_(unlocked.with_for_update(skip_locked=True))
            now = read_database_clock(connection)
            connection.execute(jobs.update().where(is_unlocked).values(serviceable_at=now))

    def read_clock(self) -> datetime:
        with self._database.connect() as connection:
            return read_database_clock(connection)

    def _update_leased_job(self, connection: Connection, job_id: str, **values: object) -> None:
        update = jobs.update().filter_by(id=job_id, lease_owner=self._owner).values(values)
        if not connection.execute(update).rowcount:
            raise LeaseLostError

    def _end_job(
        self, job_id: str, condition: ColumnElement[bool], status: FinalStatus, error: str | None
    ) -> None:
        # `error` can quote a filename. Postgres rejects NUL, and UTF-8 a lone surrogate.
        error = error and error.replace("\0", "").encode(errors="backslashreplace").decode()
        expiry = datetime.now(UTC) + self._retention
        update = jobs.update().values(status=status, error=error, expires_at=expiry, **_NO_LEASE)
        with self._database.begin() as connection:
            ended = connection.execute(update.where(jobs.c.id == job_id, condition).returning(jobs))
            if (row := ended.mappings().first()) and self._build_event:
                insert_event(connection, self._build_event(JobRecord(**row)))
