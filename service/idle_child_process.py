"""A child process that is started on demand, and stopped after an idle timeout."""

import threading
import weakref
from typing import Any

from hsgdet.service.child_process import ChildProcess


class IdleChildProcess:
    """Wraps `child` for any number of threads. The timer does not delay garbage collection."""

    def __init__(self, child: ChildProcess, idle_timeout_seconds: float) -> None:
        self._child, self._idle_timeout_seconds = child, idle_timeout_seconds
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    def call(self, method: str, *arguments: object) -> Any:  # noqa: ANN401 (the method's result)
        with self._lock:
            if self._timer:
                self._timer.cancel()
            try:
                return self._child.call(method, *arguments)
            finally:
                self._timer = threading.Timer(
                    self._idle_timeout_seconds, _close_process, [weakref.ref(self)]
                )
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        """Stop the child after any call in progress. The next call starts another."""
        with self._lock:
            self._child.close()


def _close_process(reference: weakref.ref[IdleChildProcess]) -> None:
    if process := reference():
        process.close()
