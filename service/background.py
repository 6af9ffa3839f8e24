"""A base class for background threads."""

import threading
from abc import ABC, abstractmethod
from typing import Self


class BackgroundThread(ABC):
    """A thread that runs for the duration of a `with` block."""

    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run_loop, name=type(self).__name__, daemon=True
        )

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._thread.join()

    def stop(self) -> None:
        """Ask the thread to return, without waiting for it."""
        self._stopping.set()

    @abstractmethod
    def _run_loop(self) -> None:
        """Run the thread's loop, and return promptly once `_stopping` is set."""
