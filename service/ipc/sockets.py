"""Unix sockets that have no address, so only the processes that inherit them can connect.

A listener is a socket pair. A client creates a second pair, and passes one end through the first.
"""

import select
import socket
from collections.abc import Iterator
from typing import Any

from hsgdet.service.ipc.messages import decode_payload, encode_message, read_payload


def open_connection(client_end: socket.socket) -> socket.socket:
    """Connect to the process that accepts from the other end of `client_end`."""
    connection, peer = socket.socketpair()
    with peer:
        socket.send_fds(client_end, [b"\0"], [peer.fileno()])
    return connection


def accept_connections(
    server_end: socket.socket, timeout_seconds: float | None = None
) -> Iterator[socket.socket]:
    """Yield connections until none arrives within `timeout_seconds`, or no client end is open."""
    poller = select.poll()
    poller.register(server_end, select.POLLIN)
    while poller.poll(timeout_seconds and 1000 * timeout_seconds):
        marker, descriptors, *_ = socket.recv_fds(server_end, 1, 1)
        if not marker:
            return
        for descriptor in descriptors:  # none at the descriptor limit, and the client reads EOF
            yield socket.socket(fileno=descriptor)


def send_message(connection: socket.socket, value: object) -> None:
    parts = encode_message(value)
    if (sent_count := connection.sendmsg(parts)) < sum(map(len, parts)):  # a signal arrived
        connection.sendall(b"".join(parts)[sent_count:])


def receive_message(connection: socket.socket) -> Any:  # noqa: ANN401 (any JSON value)
    """Raises EOFError if the peer has closed the connection."""
    return decode_payload(
        read_payload(lambda buffer: connection.recv_into(buffer, 0, socket.MSG_WAITALL))
    )
