"""A lock that the processes with the same weights share, and that excludes other weights.

The operating system or Postgres releases it when its holder dies.
"""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy import Connection, func, select, text
from sqlalchemy.exc import SQLAlchemyError

from hsgdet.graph_store.database import Database
from hsgdet.graph_store.errors import StoreError

_ACQUISITION_LOCK_ID = 0x68736777
_HOLDER_LOCK_CLASS = 0x68736778
_KEY_LENGTH = 7
"""The number of hexadecimal digits of a fingerprint that fit an advisory lock's key."""
# The worker of a server that was just killed needs a moment to exit.
RELEASE_TIMEOUT_SECONDS = 5.0
KEEPALIVE_SECONDS = 2.0
_POLL_SECONDS = 0.2
_HOLDERS_QUERY = text(
    "SELECT objid::int FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 "
    f"AND classid = {_HOLDER_LOCK_CLASS} "
    "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)
log = logging.getLogger(__name__)


class OtherWeightsError(StoreError):
    def __init__(self, other_key: str, key: str) -> None:
        super().__init__(
            f"a server or worker with other weights is running on this store (fingerprint "
            f"{other_key}, not {key}); stop it first, or use the same HSGDET_MODEL"
        )


class WeightsLock:
    def __init__(self, database: Database, fingerprint: str) -> None:
        self._database = database
        self._key = fingerprint[:_KEY_LENGTH]
        self._conflict: OtherWeightsError | None = None

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Hold the lock for the `with` block. Raises OtherWeightsError."""
        hold = self._hold_file if self._database.is_sqlite else self._hold_advisory_lock
        deadline = time.monotonic() + RELEASE_TIMEOUT_SECONDS
        with ExitStack() as stack:
            while True:
                try:
                    stack.enter_context(hold())
                    break
                except OtherWeightsError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(_POLL_SECONDS)
            yield

    def verify(self) -> None:
        """Raise OtherWeightsError while other weights hold the lock, taken during an outage."""
        if conflict := self._conflict:
            raise conflict.with_traceback(None)

    @contextmanager
    def _hold_file(self) -> Iterator[None]:
        """Each holder locks a file of its own, because Windows has no shared file locks."""
        with self._database.connect() as connection:
            directory = Path(f"{connection.engine.url.database}-weights")
        directory.mkdir(exist_ok=True)
        path = directory / f"{self._key}.{uuid.uuid4().hex}.holder"
        acquisition_lock = FileLock(directory / "acquisition")
        with acquisition_lock:
            for other in directory.glob("*.holder"):
                try:
                    with FileLock(other, timeout=0):
                        pass
                    other.unlink(missing_ok=True)  # its holder has exited
                except Timeout:
                    if (other_key := other.name.partition(".")[0]) != self._key:
                        raise OtherWeightsError(other_key, self._key) from None
            holder_lock = FileLock(path, thread_local=False).acquire()
        with holder_lock:
            yield

    @contextmanager
    def _hold_advisory_lock(self) -> Iterator[None]:
        stopping = threading.Event()
        thread = threading.Thread(
            target=partial(self._keep_alive, self._connect_and_lock(), stopping.wait), daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()

    def _connect_and_lock(self) -> Connection:
        """Return a connection whose transaction holds the lock, so that a pooler can be used."""
        key = int(self._key, 16)
        with ExitStack() as stack:
            connection = stack.enter_context(self._database.connect())
            # Postgres then releases the lock of a host that has lost power.
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '60s'")
            with self._database.begin() as other_connection:
                other_connection.execute(select(func.pg_advisory_xact_lock(_ACQUISITION_LOCK_ID)))
                for other_key in set(other_connection.scalars(_HOLDERS_QUERY)) - {key}:
                    raise OtherWeightsError(f"{other_key:0{_KEY_LENGTH}x}", self._key)
                connection.exec_driver_sql(
                    f"SELECT pg_advisory_xact_lock_shared({_HOLDER_LOCK_CLASS}, {key})"
                )
            stack.pop_all()
        return connection

    def _keep_alive(self, connection: Connection, wait_for_stop: Callable[[float], bool]) -> None:
        """Keep the transaction open, and take the lock again after a lost connection."""
        while not wait_for_stop(KEEPALIVE_SECONDS):
            try:
                if connection.closed:
                    connection, self._conflict = self._connect_and_lock(), None
                connection.exec_driver_sql("SELECT 1")
            except SQLAlchemyError:
                _discard_connection(connection)
            except OtherWeightsError as error:
                if not self._conflict:
                    log.error("%s", error)
                self._conflict = error
        _discard_connection(connection)


def _discard_connection(connection: Connection) -> None:
    """Close the socket without a rollback, which would fail if the server is unreachable."""
    if not connection.closed:
        connection.invalidate()
        connection.close()
