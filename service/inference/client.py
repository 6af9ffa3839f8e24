"""A runtime whose network runs in the server's inference processes, one for each device."""

import copy
import itertools
import socket
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import ImageArray
from hsgdet.model.errors import ModelError
from hsgdet.model.runtime.interface import WARM_UP_PIXELS, Backend, Device, RawOutputs, Runtime
from hsgdet.service.ipc.messages import decode_exception
from hsgdet.service.ipc.shared_memory import SharedMemory
from hsgdet.service.ipc.sockets import open_connection, receive_message, send_message

ADAPTER_REQUEST = "adapter"
"""The response of a server that needs an adapter's bytes before it can run the slice."""
_DEVICE_ROW = np.dtype(
    [
        ("start_count", np.int64),
        ("is_ready", np.int64),
        ("batch_count", np.int64),
        ("slice_count", np.int64),
        ("inference_seconds", float),
    ]
)


class InferenceUnavailableError(ModelError):
    def __init__(self) -> None:
        super().__init__("the inference process has exited, and is being restarted; retry")


class DeviceInfo(NamedTuple):
    backend: Backend
    device: Device
    max_batch: int
    max_in_flight: int
    """The number of queued slices that keeps one device busy."""


def open_device_table(memory: SharedMemory, device_count: int) -> np.ndarray:
    return memory.open_table("devices", _DEVICE_ROW, device_count)


class InferenceClient:
    """Sends each slice to the next device that is ready, whose batcher forms the batches."""

    def __init__(
        self, info: DeviceInfo, client_ends: Sequence[socket.socket], memory: SharedMemory
    ) -> None:
        self.backend, self.device, self.max_batch = info.backend, info.device, info.max_batch
        self.concurrency = info.max_in_flight * len(client_ends)
        self._client_ends = client_ends
        self._devices = open_device_table(memory, len(client_ends))
        self._idle_connections = [deque[tuple[int, socket.socket]]() for _ in client_ends]
        self._slice_counter = itertools.count()
        self._adapter: Adapter | None = None

    @property
    def is_ready(self) -> bool:
        return bool(self._devices["is_ready"].any())

    @property
    def batch_count(self) -> int:
        return int(self._devices["batch_count"].sum())

    @property
    def slice_count(self) -> int:
        return int(self._devices["slice_count"].sum())

    @property
    def inference_seconds(self) -> float:
        return float(self._devices["inference_seconds"].sum())

    def run(self, batch: ImageArray) -> list[RawOutputs]:
        """Raises InferenceUnavailableError if no process is ready, or if it exits."""
        return [self._run_slice(pixels, self._select_device()) for pixels in batch]

    def with_adapter(self, adapter: Adapter) -> "InferenceClient":
        adapted = copy.copy(self)
        adapted._adapter = adapter
        for device_index in self._list_ready_devices():  # each loads it before it runs a slice
            adapted._run_slice(WARM_UP_PIXELS, device_index)
        return adapted

    def _list_ready_devices(self) -> list[int]:
        return self._devices["is_ready"].nonzero()[0].tolist()

    def _select_device(self) -> int:
        if not (indices := self._list_ready_devices()):
            raise InferenceUnavailableError
        return indices[next(self._slice_counter) % len(indices)]

    def _run_slice(self, pixels: ImageArray, device_index: int) -> RawOutputs:
        start_count = int(self._devices["start_count"][device_index])
        connection = self._take_connection(device_index, start_count)
        try:
            send_message(connection, (pixels, self._adapter and self._adapter.digest))
            response = receive_message(connection)
            if self._adapter and response == ADAPTER_REQUEST:
                send_message(connection, self._adapter.data)
                response = receive_message(connection)
        except (OSError, EOFError) as error:
            connection.close()
            raise InferenceUnavailableError from error
        self._idle_connections[device_index].append((start_count, connection))
        outputs, failure = response
        if failure:
            raise decode_exception(*failure)
        return RawOutputs(*outputs)

    def _take_connection(self, device_index: int, start_count: int) -> socket.socket:
        """Reuse an idle connection, unless it leads to an earlier process of the device."""
        while True:
            try:
                connection_start_count, connection = self._idle_connections[device_index].pop()
            except IndexError:
                return open_connection(self._client_ends[device_index])
            if connection_start_count == start_count:
                return connection
            connection.close()


def is_runtime_ready(runtime: Runtime) -> bool:
    """False while every inference process is being restarted."""
    return not isinstance(runtime, InferenceClient) or runtime.is_ready
