"""Communication between the processes of one server: messages, sockets and shared memory."""
