"""The worker's health and progress, as other processes read them."""

from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import Column, Integer, Table, Text, select

from hsgdet.graph_store import tables
from hsgdet.graph_store.database import Database

# The worker has a low CPU priority, so its heartbeat can be late under load.
_HEARTBEAT_TIMEOUT_SECONDS = 120
STALL_SECONDS = 900
"""A worker that needs longer for one batch, over all its attempts and restarts, is unhealthy."""

# At most one row. It describes a running process, so backups omit it.
worker_status = Table(
    "worker_status",
    tables.metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("error", Text),
    Column("busy_since", tables.UtcTime),
    Column("reembedded_count", Integer),
    Column("reembedding_total", Integer),
)


class Progress(NamedTuple):
    done: int
    total: int


class WorkerStatus(NamedTuple):
    last_seen: datetime | None = None
    error: str | None = None
    """Why the last attempt to learn failed."""
    busy_since: datetime | None = None
    """When the worker first attempted its unfinished batch."""
    reembedding: Progress | None = None

    @property
    def is_running(self) -> bool:
        return (
            self.last_seen is not None and _measure_age(self.last_seen) < _HEARTBEAT_TIMEOUT_SECONDS
        )

    @property
    def cause(self) -> str | None:
        """Why nothing is being learned, or None if the worker is healthy."""
        if not self.is_running:
            return "no worker is running"
        if self.error:
            return self.error
        if self.busy_since and _measure_age(self.busy_since) > STALL_SECONDS:
            return f"one batch has taken over {STALL_SECONDS} s; the worker hangs or keeps crashing"
        return None

    @property
    def is_healthy(self) -> bool:
        return self.cause is None


def _measure_age(time: datetime) -> float:
    return (datetime.now(UTC) - time).total_seconds()


def write_worker_status(database: Database, status: WorkerStatus) -> None:
    """Store `status`, with the current time as the heartbeat."""
    done, total = status.reembedding or (None, None)
    with database.begin() as connection:
        # This row's lock also serializes concurrent workers.
        connection.execute(tables.store.update().values(worker_seen_at=datetime.now(UTC)))
        connection.execute(worker_status.delete())
        connection.execute(
            worker_status.insert().values(
                id=1,
                error=status.error and status.error.replace("\0", ""),  # Postgres rejects NUL
                busy_since=status.busy_since,
                reembedded_count=done,
                reembedding_total=total,
            )
        )


def read_worker_status(database: Database) -> WorkerStatus:
    with database.connect() as connection:
        last_seen = connection.scalar(select(tables.store.c.worker_seen_at))
        row = connection.execute(select(worker_status)).first()
    if row is None:
        return WorkerStatus(last_seen)
    total = row.reembedding_total
    progress = None if total is None else Progress(row.reembedded_count, total)
    return WorkerStatus(last_seen, row.error, row.busy_since, progress)
