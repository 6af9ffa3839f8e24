"""A process that accepts connections, serves `/detect`, and forwards every other request."""

import gc
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from hsgdet.service.api.app import create_app
from hsgdet.service.api.forwarding import ForwardingMiddleware
from hsgdet.service.api.vocabulary_sync import VocabularySyncMiddleware
from hsgdet.service.detection.pipeline import open_pipeline
from hsgdet.service.inference.client import DeviceInfo, InferenceClient
from hsgdet.service.ipc.shared_memory import SharedMemory
from hsgdet.service.monitoring.process_metrics import ProcessMetrics
from hsgdet.service.serving.context import ChildContext
from hsgdet.service.settings import Settings

DRAIN_SECONDS = 120
UVICORN_OPTIONS: dict[str, Any] = {
    "access_log": False,
    "log_config": None,
    "timeout_graceful_shutdown": DRAIN_SECONDS,
}


@contextmanager
def open_shared_app(
    settings: Settings, client: InferenceClient, memory: SharedMemory
) -> Iterator[tuple[FastAPI, ASGIApp]]:
    """Yield the application, and the same behind `VocabularySyncMiddleware`."""
    # The inference processes form the batches.
    with open_pipeline(settings.model_copy(update={"max_batch": 1}), client) as pipeline:
        app = create_app(replace(pipeline, process_metrics=ProcessMetrics(memory)), memory)
        yield app, VocabularySyncMiddleware(app, pipeline.vocabulary_cache, memory)


class HttpProcess:
    """All arguments after `device_info` are inherited file descriptors."""

    def __init__(
        self,
        context: list[Any],
        device_info: list[Any],
        device_ends: list[int],
        main_process_end: int,
        listeners: list[int],
    ) -> None:
        settings, _, memory = ChildContext(*context).initialize_process()
        client_ends = [socket.socket(fileno=descriptor) for descriptor in device_ends]
        client = InferenceClient(DeviceInfo(*device_info), client_ends, memory)
        self._exit_stack = ExitStack()
        _, app = self._exit_stack.enter_context(open_shared_app(settings, client, memory))
        app = ForwardingMiddleware(app, socket.socket(fileno=main_process_end))
        self._config = uvicorn.Config(app, lifespan="off", ws="none", **UVICORN_OPTIONS)
        self._listeners = [socket.socket(fileno=descriptor) for descriptor in listeners]
        gc.freeze()

    def describe(self) -> None:
        """Return once the process is ready to serve."""

    def serve(self) -> None:
        uvicorn.Server(self._config).run(self._listeners)
