"""The process that runs the network on one device."""

import logging
import os
import signal
import socket
from contextlib import ExitStack
from typing import Any

from hsgdet.model.runtime.devices import select_cuda_device
from hsgdet.model.runtime.interface import WARM_UP_PIXELS
from hsgdet.service.inference.client import DeviceInfo, open_device_table
from hsgdet.service.inference.loading import open_batcher
from hsgdet.service.inference.server import InferenceServer
from hsgdet.service.serving.context import ChildContext

log = logging.getLogger(__name__)


class InferenceProcess:
    def __init__(
        self, context: list[Any], device_index: int, device_count: int, server_end: int
    ) -> None:
        # A service manager signals every process, and this one must outlast the HTTP processes.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if device_count > 1:
            select_cuda_device(device_index)
        settings, files, memory = ChildContext(*context).initialize_process()
        self._exit_stack = ExitStack()
        self._batcher = self._exit_stack.enter_context(open_batcher(settings, files))
        device_row = open_device_table(memory, device_count)[device_index]
        self._server = InferenceServer(self._batcher, device_row, self._exit_if_runtime_fails)
        self._server_end = socket.socket(fileno=server_end)

    def describe(self) -> DeviceInfo:
        return self._server.info

    def serve(self) -> None:
        self._server.serve(self._server_end)

    def _exit_if_runtime_fails(self) -> None:
        """After some CUDA errors, every later call fails until the process is restarted."""
        if error := self._batcher.submit(WARM_UP_PIXELS).exception():
            log.error("the network also fails on a blank slice: %r", error)
            os._exit(1)
