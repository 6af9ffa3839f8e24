"""Report the worker's status from a thread, so that a long batch does not look like a crash."""

import logging
from datetime import UTC, datetime

from hsgdet.graph_store.database import Database
from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS
from hsgdet.graph_store.worker_status import (
    Progress,
    WorkerStatus,
    read_worker_status,
    write_worker_status,
)
from hsgdet.service.background import BackgroundThread

HEARTBEAT_SECONDS = 2.0
_MAX_ERROR_LENGTH = 500
log = logging.getLogger(__name__)


class Heartbeat(BackgroundThread):
    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database
        previous = read_worker_status(database)
        # A worker that is restarted after each crash on one batch must eventually be unhealthy.
        self._status = WorkerStatus(busy_since=previous.busy_since if previous.is_running else None)

    def record_attempt(self) -> None:
        if not self._status.busy_since:
            self._status = self._status._replace(busy_since=datetime.now(UTC))

    def record_progress(self, progress: Progress) -> None:
        self._status = WorkerStatus(busy_since=datetime.now(UTC), reembedding=progress)

    def record_success(self) -> None:
        self._status = WorkerStatus()

    def record_failure(self, error: Exception) -> None:
        first_line = str(error).partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line}"[:_MAX_ERROR_LENGTH]
        self._status = self._status._replace(error=cause.encode(errors="replace").decode())

    def _run_loop(self) -> None:
        while True:
            try:
                write_worker_status(self._database, self._status)
            except TRANSIENT_STORE_ERRORS as error:
                log.debug("could not write the heartbeat: %s", error)
            if self._stopping.wait(HEARTBEAT_SECONDS):
                return
