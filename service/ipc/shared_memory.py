"""Tables that the processes of one server share."""

import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike


class SharedMemory:
    """Each table is a file with no name, which the kernel frees when its last process exits.

    The main process, of index 0, opens every table before it passes `descriptors` to a child.
    With one process, the tables are ordinary arrays.
    """

    def __init__(
        self,
        process_count: int = 1,
        process_index: int = 0,
        descriptors: dict[str, int] | None = None,
    ) -> None:
        self.process_count = process_count
        self.process_index = process_index
        self.descriptors = descriptors or {}
        self._thread_lock = threading.Lock()
        self._lock_descriptor = self._open_file("lock", 1) if process_count > 1 else None

    def open_table(self, name: str, dtype: DTypeLike, row_count: int | None = None) -> np.ndarray:
        """Return an array that starts as zeros. By default it has one row for each process."""
        row_count = row_count or self.process_count
        if self.process_count == 1:
            return np.zeros(row_count, dtype)
        byte_count = row_count * np.dtype(dtype).itemsize
        return np.frombuffer(mmap.mmap(self._open_file(name, byte_count), byte_count), dtype)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other threads and processes. The kernel releases it if its holder dies."""
        with self._thread_lock:
            if self._lock_descriptor is None:
                yield
                return
            os.lockf(self._lock_descriptor, os.F_LOCK, 0)
            try:
                yield
            finally:
                os.lockf(self._lock_descriptor, os.F_ULOCK, 0)

    def _open_file(self, name: str, byte_count: int) -> int:
        if self.process_index == 0 and name not in self.descriptors:
            if hasattr(os, "memfd_create"):
                descriptor = os.memfd_create(f"hsgdet-{name}")
            else:
                with tempfile.TemporaryFile() as file:
                    descriptor = os.dup(file.fileno())
            os.ftruncate(descriptor, byte_count)
            self.descriptors[name] = descriptor
        return self.descriptors[name]
