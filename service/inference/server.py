"""Serve one batcher to the `InferenceClient` of every process of a server."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from cachetools import LRUCache

from hsgdet.model.adapter.weights import Adapter
from hsgdet.service.inference.batcher import CACHED_ADAPTERS, Batcher
from hsgdet.service.inference.client import ADAPTER_REQUEST, DeviceInfo
from hsgdet.service.ipc.messages import encode_exception
from hsgdet.service.ipc.sockets import accept_connections, receive_message, send_message

_COUNTER_NAMES = ("batch_count", "slice_count", "inference_seconds")


class InferenceServer:
    """Each connection has a thread, and carries one slice at a time.

    Args:
        device_row: this device's row of `open_device_table`.
        on_failure: called after a slice's error has been sent to its client.
    """

    def __init__(
        self, batcher: Batcher, device_row: np.void, on_failure: Callable[[], object] = lambda: None
    ) -> None:
        runtime = batcher.runtime
        self.info = DeviceInfo(
            runtime.backend, runtime.device, batcher.max_batch, batcher.concurrency + 1
        )
        self._batcher = batcher
        self._device_row = device_row
        self._on_failure = on_failure
        self._earlier_totals = {name: device_row[name].item() for name in _COUNTER_NAMES}
        self._adapters = LRUCache[str, Adapter](CACHED_ADAPTERS)
        self._adapter_lock = threading.Lock()
        self._counter_lock = threading.Lock()
        device_row["start_count"] += 1
        device_row["is_ready"] = True

    def serve(self, server_end: socket.socket) -> None:
        """Accept connections until every client end is closed."""
        for connection in accept_connections(server_end):
            threading.Thread(target=self._serve_connection, args=[connection], daemon=True).start()

    def _serve_connection(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, EOFError):
            while True:
                pixels, digest = receive_message(connection)
                adapter = self._get_adapter(connection, digest) if digest else None
                try:
                    outputs = self._batcher.submit(pixels, adapter).result()
                except Exception as error:
                    send_message(connection, (None, encode_exception(error)))
                    self._on_failure()
                else:
                    self._publish_counters()
                    send_message(connection, (outputs, None))

    def _get_adapter(self, connection: socket.socket, digest: str) -> Adapter:
        """Ask the client for an adapter that is not cached. Other clients wait for that copy."""
        with self._adapter_lock:
            if digest not in self._adapters:
                send_message(connection, ADAPTER_REQUEST)
                self._adapters[digest] = Adapter(receive_message(connection))
            return self._adapters[digest]

    def _publish_counters(self) -> None:
        with self._counter_lock:
            for name, earlier_total in self._earlier_totals.items():
                self._device_row[name] = earlier_total + getattr(self._batcher, name)
