"""The main process of a server that has several HTTP processes.

It supervises them and the inference processes, runs jobs and webhooks, and serves the requests
that the HTTP processes forward.
"""

import asyncio
import errno
import signal
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from fastapi import FastAPI
from starlette.types import ASGIApp

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.runtime.interface import Runtime
from hsgdet.service.api.forwarding import serve_forwarded_request
from hsgdet.service.child_process import ChildProcess
from hsgdet.service.inference.client import DeviceInfo, InferenceClient, open_device_table
from hsgdet.service.inference.loading import open_batcher
from hsgdet.service.inference.server import InferenceServer
from hsgdet.service.ipc.shared_memory import SharedMemory
from hsgdet.service.ipc.sockets import accept_connections
from hsgdet.service.serving.context import ChildContext
from hsgdet.service.serving.http_process import DRAIN_SECONDS, open_shared_app
from hsgdet.service.serving.supervisor import ProcessSupervisor
from hsgdet.service.settings import Settings

INFERENCE_FACTORY = "hsgdet.service.serving.inference_process:InferenceProcess"
_HTTP_FACTORY = "hsgdet.service.serving.http_process:HttpProcess"
_COMMAND_LINE_SETTINGS = {"host", "port", "data_dir", "model", "device"}
_EXIT_SECONDS = 5


class MainProcess:
    """Starts the inference processes and opens the stores. Closing `stack` stops everything.

    Args:
        runtime: if given, this process serves it in place of inference processes.
    """

    def __init__(
        self,
        stack: ExitStack,
        settings: Settings,
        http_count: int,
        device_count: int,
        runtime: Runtime | None = None,
    ) -> None:
        self._stack = stack
        self._settings = settings
        self._files = ModelFiles.find(settings.model)
        self._http_count = http_count
        self._memory = SharedMemory(1 + http_count + device_count)
        self._listeners = _bind_listeners(stack, settings.host, settings.port)
        self._devices = open_device_table(self._memory, device_count)
        pairs = [self._create_socket_pair() for _ in range(device_count)]
        self._device_ends, server_ends = zip(*pairs, strict=True)
        if runtime:
            self._device_info = self._serve_runtime(runtime, *server_ends)
        else:
            self._device_info = self._start_inference_processes(server_ends)
        client = InferenceClient(self._device_info, self._device_ends, self._memory)
        self._apps = stack.enter_context(open_shared_app(settings, client, self._memory))

    def serve(self) -> None:
        """Serve until SIGINT or SIGTERM, and then until the running requests have finished."""
        asyncio.run(self._serve(*self._apps))

    async def _serve(self, app: FastAPI, synchronized_app: ASGIApp) -> None:
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(signal_number, stopping.set)
        client_end, server_end = self._create_socket_pair()
        tasks: set[asyncio.Task[None]] = set()

        def accept_requests() -> None:
            for connection in accept_connections(server_end, timeout_seconds=0):
                tasks.add(task := loop.create_task(serve_request(connection)))
                task.add_done_callback(tasks.discard)

        serve_request = partial(serve_forwarded_request, synchronized_app)
        async with app.router.lifespan_context(app):
            loop.add_reader(server_end, accept_requests)
            supervisors = [
                self._start_http_process(app, index, client_end)
                for index in range(1, 1 + self._http_count)
            ]
            started = asyncio.gather(*(asyncio.wrap_future(s.first_start) for s in supervisors))
            stopped = loop.create_task(stopping.wait())
            events: list[asyncio.Future[Any]] = [started, stopped]
            await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
            if not stopping.is_set():
                started.result()
                for listener in self._listeners:
                    listener.listen()
                for supervisor in supervisors:
                    supervisor.start_serving()
                await stopped
            started.add_done_callback(asyncio.Future.exception)  # a terminated start is no error
            await asyncio.to_thread(self._drain_http_processes, supervisors)

    def _drain_http_processes(self, supervisors: Sequence[ProcessSupervisor]) -> None:
        with ThreadPoolExecutor(len(supervisors)) as executor:
            for supervisor in supervisors:
                supervisor.stop()
                executor.submit(supervisor.terminate, DRAIN_SECONDS + _EXIT_SECONDS)
            for listener in self._listeners:
                listener.close()

    def _serve_runtime(self, runtime: Runtime, server_end: socket.socket) -> DeviceInfo:
        batcher = self._stack.enter_context(open_batcher(self._settings, self._files, runtime))
        server = InferenceServer(batcher, self._devices[0])
        # The thread owns a duplicate, so that closing the stack cannot interrupt its read.
        threading.Thread(target=server.serve, args=[server_end.dup()], daemon=True).start()
        return server.info

    def _start_inference_processes(self, server_ends: Sequence[socket.socket]) -> DeviceInfo:
        supervisors = [
            self._start_child(
                "inference",
                INFERENCE_FACTORY,
                1 + self._http_count + index,
                [index, len(server_ends), server_end.fileno()],
                [server_end],
                partial(_refuse_slices, self._devices[index], server_end),
            )
            for index, server_end in enumerate(server_ends)
        ]
        for supervisor in supervisors:
            supervisor.start_serving()
        descriptions = [supervisor.first_start.result() for supervisor in supervisors]
        return DeviceInfo(*descriptions[0])

    def _start_http_process(
        self, app: FastAPI, process_index: int, client_end: socket.socket
    ) -> ProcessSupervisor:
        device_ends, listeners = (
            [end.fileno() for end in ends] for ends in (self._device_ends, self._listeners)
        )
        return self._start_child(
            "HTTP",
            _HTTP_FACTORY,
            process_index,
            [self._device_info, device_ends, client_end.fileno(), listeners],
            [*self._device_ends, client_end, *self._listeners],
            partial(app.state.admission.release_process, process_index),
        )

    def _start_child(
        self,
        name: str,
        factory: str,
        process_index: int,
        arguments: Sequence[object],
        sockets: Sequence[socket.socket],
        on_exit: partial[None],
    ) -> ProcessSupervisor:
        tables = dict(self._memory.descriptors)
        context = ChildContext(
            self._settings.model_dump(mode="json", include=_COMMAND_LINE_SETTINGS),
            self._files.fingerprint,
            self._memory.process_count,
            process_index,
            tables,
        )
        descriptors = [*tables.values(), *(end.fileno() for end in sockets)]
        child = ChildProcess(name, factory, context, *arguments, descriptors=descriptors)
        return self._stack.enter_context(ProcessSupervisor(child, on_exit))

    def _create_socket_pair(self) -> tuple[socket.socket, socket.socket]:
        client_end, server_end = map(self._stack.enter_context, socket.socketpair())
        return client_end, server_end


def _refuse_slices(device_row: np.void, server_end: socket.socket) -> None:
    """Mark a device as down, and fail the connections that its process had not accepted."""
    device_row["is_ready"] = False
    for connection in accept_connections(server_end, timeout_seconds=0.1):
        connection.close()


def _bind_listeners(stack: ExitStack, host: str, port: int) -> list[socket.socket]:
    """Bind each address of `host`. The port opens only once every process is ready."""
    listeners = []
    addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    for family, kind, protocol, _, address in dict.fromkeys(addresses):
        listener = stack.enter_context(socket.socket(family, kind, protocol))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
        try:
            listener.bind(address)
        except OSError as error:
            # "localhost" resolves to ::1 even where IPv6 is disabled.
            if error.errno == errno.EADDRNOTAVAIL and len(addresses) > 1:
                continue
            raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        listeners.append(listener)
    if not listeners:
        raise OSError(f"cannot listen on {host}:{port}: this machine has no such address")
    return listeners
