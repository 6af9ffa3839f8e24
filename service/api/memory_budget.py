"""A semaphore that counts bytes, shared by the processes of a server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
from anyio import Event, move_on_after

from hsgdet.service.ipc.shared_memory import SharedMemory

_POLL_SECONDS = 0.02  # a grant by another process sets no event in this one
_FREE, _WAITING, _GRANTED = range(3)
_RESERVATION = np.dtype(
    [(name, np.int64) for name in ("state", "sequence", "process_index", "byte_count")]
)


class MemoryBudget:
    """Grants reservations in arrival order. Only event loops reserve, at most `capacity` at once.

    A later reservation is granted first if it cannot delay an earlier one, so small requests do
    not wait for queued large ones, and large ones do not starve.
    """

    def __init__(self, limit_bytes: int, capacity: int, memory: SharedMemory) -> None:
        self.limit_bytes = limit_bytes
        self._memory = memory
        self._reservations = memory.open_table("reservations", _RESERVATION, capacity)
        self._states = self._reservations["state"]
        self._grant_events: dict[int, Event] = {}

    @asynccontextmanager
    async def reserve(self, byte_count: int) -> AsyncIterator[None]:
        """Wait until `byte_count` fits. A count above the limit reserves the whole budget."""
        row = self._insert_reservation(min(byte_count, self.limit_bytes))
        try:
            while self._states[row] != _GRANTED:
                self._grant_events[row] = granted = Event()
                with move_on_after(_POLL_SECONDS):
                    await granted.wait()
            yield
        finally:
            self._grant_events.pop(row, None)
            with self._memory.lock():
                self._states[row] = _FREE
                self._grant_reservations()
            for waiting_row, granted in self._grant_events.items():
                if self._states[waiting_row] == _GRANTED:
                    granted.set()

    def release_process(self, process_index: int) -> None:
        """Free the reservations of an exited process. Any thread may call it."""
        with self._memory.lock():
            self._states[self._reservations["process_index"] == process_index] = _FREE
            self._grant_reservations()

    def _insert_reservation(self, byte_count: int) -> int:
        with self._memory.lock():
            row = int(np.flatnonzero(self._states == _FREE)[0])
            sequence = self._reservations["sequence"].max() + 1
            # The state is written last, since the process can be killed between any two writes.
            self._reservations[row] = _FREE, sequence, self._memory.process_index, byte_count
            self._states[row] = _WAITING
            self._grant_reservations()
        return row

    def _grant_reservations(self) -> None:
        if _WAITING not in self._states:
            return
        later_bytes = int(self._reservations["byte_count"][self._states == _GRANTED].sum())
        available_bytes = self.limit_bytes - later_bytes
        rows = np.flatnonzero(self._states)
        rows = rows[self._reservations["sequence"][rows].argsort()]
        for row, (state, _, _, byte_count) in zip(
            rows.tolist(), self._reservations[rows].tolist(), strict=True
        ):
            if state == _GRANTED:
                later_bytes -= byte_count
            elif byte_count <= available_bytes:
                available_bytes -= byte_count
                self._states[row] = _GRANTED
            else:
                # It must fit as soon as the earlier reservations are released.
                available_bytes = min(available_bytes, self.limit_bytes - byte_count - later_bytes)
