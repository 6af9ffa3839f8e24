"""Cross-process locks, each released automatically if its holder dies."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock
from sqlalchemy import Engine, func, select

WRITE_LOCK_ID, TRAINING_LOCK_ID = 0x68736765, 0x68736779
_POLL_SECONDS = 0.01


class StoreLock:
    """The advisory lock `lock_id` on Postgres. On SQLite, a file that ends in `suffix`."""

    def __init__(self, engine: Engine, lock_id: int, suffix: str) -> None:
        self._engine, self._lock_id, self._suffix = engine, lock_id, suffix
        # Threads block on this lock first, so that they cannot exhaust the connection pool.
        self._thread_lock = threading.RLock()
        self._is_held = False

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Hold the lock for the `with` block. It is reentrant."""
        with self._thread_lock, ExitStack() as stack:
            if not self._is_held:
                self._acquire_process_lock(stack)
                self._is_held = True
                stack.callback(setattr, self, "_is_held", False)
            yield

    def _acquire_process_lock(self, stack: ExitStack) -> None:
        if self._engine.name == "sqlite":
            # A file lock, since SQLite's write lock would also block inserts into the buffer.
            lock = FileLock(f"{self._engine.url.database}{self._suffix}")
            stack.enter_context(lock.acquire(poll_interval=_POLL_SECONDS))
        else:
            connection = stack.enter_context(self._engine.connect())
            connection.execute(select(func.pg_advisory_xact_lock(self._lock_id)))
