"""Decode jobs' scenes in child processes, so that a crash or an OOM kill spares the API process.

The network stays in the parent, which runs the child's slices through its batcher.
"""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.runtime.interface import RawOutputs
from hsgdet.service.child_process import ChildProcess
from hsgdet.service.inference.batcher import SliceRunner
from hsgdet.service.jobs.messages import decode_message, encode_message
from hsgdet.service.jobs.scene_worker import FinishedRow, OutputsRequest, ScanRequest, SliceRequest

SCENE_PROCESS_ERRORS = (ChildProcessError, MemoryError)
_IDLE_TIMEOUT_SECONDS = 60


class SceneProcess(ChildProcess):
    """A child process that runs a `SceneWorker`."""

    def __init__(self) -> None:
        super().__init__("decoder", "hsgdet.service.jobs.scene_worker:SceneWorker")

    def call(self, method: str, *arguments: object) -> Any:  # noqa: ANN401 (the method's result)
        return decode_message(super().call("dispatch_call", method, encode_message(arguments)))


class _ProcessPool:
    """Keeps each idle process for `_IDLE_TIMEOUT_SECONDS`, since a start takes about a second."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle_timers: dict[ChildProcess, threading.Timer] = {}

    def acquire_process(self) -> ChildProcess:
        with self._lock:
            if self._idle_timers:
                process, timer = self._idle_timers.popitem()
                timer.cancel()
                return process
        return SceneProcess()

    def release_process(self, process: ChildProcess) -> None:
        timer = threading.Timer(_IDLE_TIMEOUT_SECONDS, self._close_if_idle, [process])
        timer.daemon = True
        with self._lock:
            self._idle_timers[process] = timer
            timer.start()

    def _close_if_idle(self, process: ChildProcess) -> None:
        with self._lock:
            if self._idle_timers.pop(process, None):
                process.close()


_pool = _ProcessPool()


@contextmanager
def borrow_scene_process() -> Iterator[ChildProcess]:
    """Yield an idle or new `SceneProcess`. Any exception but an ImageError kills it."""
    process = _pool.acquire_process()
    try:
        yield process
    except ImageError:
        _pool.release_process(process)
        raise
    except BaseException:
        process.close()
        raise
    _pool.release_process(process)


def scan_in_process(
    process: ChildProcess, request: ScanRequest, batcher: SliceRunner
) -> Iterator[FinishedRow | None]:
    """Yield each finished row, and None after each slice's inference."""
    futures: deque[Future[RawOutputs]] = deque()
    message = process.call("start_scan", request)
    while message is not None:
        outputs = None
        if isinstance(message, SliceRequest):
            futures.append(batcher.submit(message.pixels, request.task.adapter))
        elif isinstance(message, OutputsRequest):
            outputs = futures.popleft().result()
            yield None
        else:
            yield message
        message = process.call("resume_scan", outputs)


def describe_process_error(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "the decoder ran out of memory"
    if str(error).endswith("status -9"):
        return "the decoder process was killed (SIGKILL), as happens when memory runs out"
    return f"the decoder crashed ({error})"
