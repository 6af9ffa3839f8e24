"""Run an object in a child process that exits with its parent.

`multiprocessing` would import the caller's `__main__` again, which fails in a script that has no
guard. This module is the client and, run as a program, the child. They exchange messages
through the child's stdin and stdout.
"""

import os
import pkgutil
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from hsgdet.service.ipc.messages import (
    Payload,
    decode_exception,
    decode_payload,
    encode_exception,
    encode_message,
    read_payload,
)
from hsgdet.service.monitoring.logs import configure_json_logging


class ChildProcess:
    """Starts the child on the first call, and again after a failure. Calls must not overlap.

    The child exits when this object is closed or garbage-collected, or when its process dies.
    Arguments and results are JSON values, bytes and NumPy arrays, nested at any depth.

    Args:
        name: identifies the process in error messages.
        factory: "module:name" of a callable. Only the child imports it, and calls it with
            `arguments` to create the object.
        descriptors: file descriptors that the child inherits under the same numbers; POSIX only.
    """

    def __init__(
        self, name: str, factory: str, *arguments: object, descriptors: Collection[int] = ()
    ) -> None:
        self._descriptors = descriptors
        self.name = name
        self._factory = factory
        self._arguments = arguments
        self._child: subprocess.Popen[bytes] | None = None
        self._stop_child: Callable[[], object] = lambda: None

    def call(self, method: str, *arguments: object) -> Any:  # noqa: ANN401 (the method's result)
        """Call a method of the object. An exception in it or in the factory is raised here.

        Raises:
            ChildProcessError: the child exited without a response.
        """
        child = self._child
        if child is None or child.poll() is not None:
            self.close()
            command = [sys.executable, "-P", "-m", __name__, self._factory]
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=self._descriptors
            )
            self._child, self._stop_child = child, weakref.finalize(self, _stop_process, child)
            try:
                self._request(child, self._arguments)
            except BaseException:
                self.close()
                raise
        return self._request(child, (method, arguments))

    def terminate(self) -> None:
        """Send SIGTERM to the child, if it is running."""
        if child := self._child:
            child.terminate()

    def close(self) -> None:
        """Kill the child. From another thread, this interrupts a call in progress."""
        self._stop_child()

    def _request(self, child: subprocess.Popen[bytes], request: object) -> object:
        assert child.stdin and isinstance(child.stdout, BufferedReader)
        parts = encode_message(request)
        try:
            _write_message(child.stdin, parts)
            response = read_payload(child.stdout.readinto)
        except (OSError, EOFError, ValueError) as error:  # ValueError: `close` closed the pipe
            self.close()
            status = child.wait()
            raise ChildProcessError(
                f"the {self.name} process exited with status {status}"
            ) from error
        except BaseException:
            # After an interrupt, a late response would be read as that of the next request.
            self.close()
            raise
        result, failure = decode_payload(response)
        if failure:
            raise decode_exception(*failure)
        return result


def exit_when_stdin_closes(on_message: Callable[[Payload], object] = lambda _: None) -> None:
    """Pass each message on stdin to `on_message` in a thread, and exit at the end of the stream.

    The pipe moves to a private descriptor first, and stdin becomes the null device. On Windows, a
    pending read blocks every other operation on its handle, and loading a library such as FAISS
    queries stdin.
    """
    pipe = os.fdopen(os.dup(0), "rb")
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), 0)

    def read_messages() -> None:
        try:
            while True:
                on_message(read_payload(pipe.readinto))
        finally:
            os._exit(0)

    threading.Thread(target=read_messages, daemon=True).start()


def prefer_for_oom_kill() -> None:
    """On Linux, make the OOM killer choose this process before its parent."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _stop_process(child: subprocess.Popen[bytes]) -> None:
    # Leaving the block closes the pipes, which fails if stdin holds unsent bytes.
    with suppress(OSError), child:
        child.kill()


def _write_message(stream: IO[bytes], parts: list[Payload]) -> None:
    stream.writelines(parts)
    stream.flush()


def _serve_requests(factory: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries must not print into the pipe
    requests = SimpleQueue[Payload]()
    exit_when_stdin_closes(requests.put)
    configure_json_logging()
    target = None
    while True:
        try:
            request, result = decode_payload(requests.get()), None
            if target is None:
                target = pkgutil.resolve_name(factory)(*request)
            else:
                method, arguments = request
                result = getattr(target, method)(*arguments)
            response = encode_message((result, None))
        except Exception as error:
            response = encode_message((None, encode_exception(error)))
        _write_message(responses, response)


if __name__ == "__main__":
    _serve_requests(sys.argv[1])
