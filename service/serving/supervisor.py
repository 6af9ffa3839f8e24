"""Keep a child process running."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hsgdet.service.background import BackgroundThread
from hsgdet.service.child_process import ChildProcess

RESTART_SECONDS = 1.0
_MAX_RESTART_SECONDS = 30
_POLL_SECONDS = 0.1
log = logging.getLogger(__name__)


class ProcessSupervisor(BackgroundThread):
    """Calls `describe` and then `serve` on the child's object, and restarts a child that exits.

    Args:
        on_exit: called once the child has exited, before any restart.
    """

    def __init__(self, child: ChildProcess, on_exit: Callable[[], object]) -> None:
        super().__init__()
        self.first_start = Future[Any]()
        """The result of `describe`, or the error of the first start, which is not retried."""
        self._may_serve = threading.Event()
        self._child = child
        self._on_exit = on_exit

    def __exit__(self, *_: object) -> None:
        self.stop()
        while self._thread.is_alive():  # the thread may be about to start another child
            self._child.close()
            self._thread.join(_POLL_SECONDS)

    def start_serving(self) -> None:
        """Let the child proceed from its first `describe` to `serve`."""
        self._may_serve.set()

    def stop(self) -> None:
        super().stop()
        self._may_serve.set()

    def terminate(self, timeout_seconds: float) -> None:
        """Send SIGTERM, and wait at most `timeout_seconds` for the child to exit."""
        self.stop()
        deadline = time.monotonic() + timeout_seconds
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._child.terminate()
            self._thread.join(_POLL_SECONDS)

    def _run_loop(self) -> None:
        delay_seconds = RESTART_SECONDS
        while not self._stopping.is_set():
            cause = f"the {self._child.name} process stopped"
            try:
                description = self._child.call("describe")
                if not self.first_start.done():
                    self.first_start.set_result(description)
                delay_seconds = RESTART_SECONDS
                self._may_serve.wait()
                if not self._stopping.is_set():
                    self._child.call("serve")
            except Exception as error:
                if not self.first_start.done():
                    return self.first_start.set_exception(error)
                cause = str(error)
            self._child.close()
            self._on_exit()
            if not self._stopping.wait(delay_seconds):
                log.warning("restarting the %s process: %s", self._child.name, cause)
            delay_seconds = min(2 * delay_seconds, _MAX_RESTART_SECONDS)
