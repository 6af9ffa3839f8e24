import asyncio
import socket

import pytest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from hsgdet.service.api.forwarding import ForwardingMiddleware, serve_forwarded_request
from hsgdet.service.ipc.sockets import accept_connections

CHUNK = {"type": "http.request", "body": bytes(range(256)) * 4096, "more_body": True}
END = {"type": "http.request", "body": b"", "more_body": False}
SCOPE = {"type": "http", "method": "POST", "path": "/jobs", "headers": [(b"x-name", b"\xff")]}


def forward_request(app, messages):
    """Return the response's messages. `messages` loses those that were received."""
    sent = []

    async def receive():
        return messages.pop(0) if messages else await asyncio.Future()

    async def send(message):
        sent.append(message)

    async def run():
        client_end, server_end = socket.socketpair()
        with client_end, server_end:
            middleware = ForwardingMiddleware(None, client_end)
            client = asyncio.create_task(middleware(dict(SCOPE), receive, send))
            connection = await asyncio.to_thread(next, accept_connections(server_end))
            await asyncio.gather(client, serve_forwarded_request(app, connection))

    asyncio.run(asyncio.wait_for(run(), 60))
    return sent


def test_large_bodies_and_headers_cross_in_both_directions():
    async def echo(scope, receive, send):
        body = await Request(scope, receive).body()
        response = StreamingResponse(iter([body, body]), headers=Request(scope).headers)
        await response(scope, receive, send)

    start, *chunks = forward_request(echo, [CHUNK] * 5 + [END])
    assert start["headers"] == SCOPE["headers"]
    assert b"".join(chunk["body"] for chunk in chunks) == CHUNK["body"] * 10


@pytest.mark.parametrize("read_count", [0, 1])
def test_refusal_is_delivered_without_reading_the_whole_body(read_count):
    async def refuse(scope, receive, send):
        for _ in range(read_count):
            await receive()
        await Response("too large", 413)(scope, receive, send)

    messages = [CHUNK] * 1000
    start, body = forward_request(refuse, messages)
    assert (start["status"], body["body"]) == (413, b"too large")
    assert (len(messages) == 1000) == (read_count == 0)


def test_disconnect_reaches_the_application():
    async def read_body(scope, receive, send):
        try:
            await Request(scope, receive).body()
        except ClientDisconnect:
            await Response(status_code=400)(scope, receive, send)

    assert forward_request(read_body, [CHUNK, {"type": "http.disconnect"}])[0]["status"] == 400
