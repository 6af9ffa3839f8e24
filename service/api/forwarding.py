"""Relay a request from an HTTP process to the main process, as ASGI messages on a local socket.

Jobs, indexes and caches then exist once, however many processes serve `/detect`.
"""

import asyncio
import logging
import socket
from contextlib import closing, suppress
from typing import Any, Self

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hsgdet.service.ipc.messages import LENGTH_BYTES, decode_payload, encode_message
from hsgdet.service.ipc.sockets import open_connection
from hsgdet.service.monitoring.process_metrics import DETECT_ROUTE

_BUFFER_BYTES = 2**20
_DISCONNECT = {"type": "http.disconnect"}
# The body is read only on request, so that a refusal precedes any "100 Continue".
_BODY_REQUEST = {"type": "hsgdet.body_request"}
log = logging.getLogger(__name__)


class _MessageStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, connection: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=_BUFFER_BYTES))

    async def send(self, message: Message) -> None:
        """Like an ASGI server, discard `message` if the peer has disconnected."""
        with suppress(ConnectionError):
            if not self._writer.is_closing():
                self._writer.write(b"".join(encode_message(message)))
            await self._writer.drain()

    async def receive(self) -> dict[str, Any] | None:
        """Return None at the end of the stream."""
        try:
            length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
            message = decode_payload(await self._reader.readexactly(length))
        except (EOFError, ConnectionError):
            return None
        if "headers" in message:
            message["headers"] = list(map(tuple, message["headers"]))
        return message

    async def wait_for_peer_close(self) -> None:
        """Closing with unread input would reset the connection, and lose the response."""
        with suppress(OSError):
            self._writer.write_eof()
            while await self._reader.read(_BUFFER_BYTES):
                pass

    def close(self) -> None:
        self._writer.transport.abort()


class ForwardingMiddleware:
    """Passes `POST /detect` to `app`, and every other request to the main process."""

    def __init__(self, app: ASGIApp, main_process: socket.socket) -> None:
        self._app = app
        self._main_process = main_process

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope["method"], scope["path"]) == DETECT_ROUTE:
            return await self._app(scope, receive, send)
        is_body_requested = asyncio.Event()

        async def forward_body() -> None:
            await is_body_requested.wait()
            while (message := await receive()) != _DISCONNECT:
                await stream.send(message)
            await stream.send(message)

        with closing(await _MessageStream.open(open_connection(self._main_process))) as stream:
            await stream.send(scope)
            body_task = asyncio.create_task(forward_body())
            try:
                while message := await stream.receive():
                    if message == _BODY_REQUEST:
                        is_body_requested.set()
                    else:
                        await send(message)
            finally:
                body_task.cancel()


async def serve_forwarded_request(app: ASGIApp, connection: socket.socket) -> None:
    """Run `app` on the request that a `ForwardingMiddleware` sends through `connection`."""
    # The queue makes `receive` safe to cancel, which a partial read of the stream is not.
    messages = asyncio.Queue[Message](1)
    body_task: asyncio.Task[None] | None = None

    async def queue_body() -> None:
        await stream.send(_BODY_REQUEST)
        while (message := await stream.receive()) and message != _DISCONNECT:
            await messages.put(message)
        while True:
            await messages.put(_DISCONNECT)

    async def receive() -> Message:
        nonlocal body_task
        body_task = body_task or asyncio.create_task(queue_body())
        return await messages.get()

    with closing(await _MessageStream.open(connection)) as stream:
        try:
            if scope := await stream.receive():
                await app(scope, receive, stream.send)
        except Exception:
            log.exception("a request failed")
        finally:
            if body_task:
                body_task.cancel()
                await asyncio.wait([body_task])
        await stream.wait_for_peer_close()
