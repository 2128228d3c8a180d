"""Runs in the guest. Moves N bytes for each `GET /VERB/N`, doing as little else as it can."""

import socket
import sys
import threading
from typing import BinaryIO

ZEROS = memoryview(bytes(1 << 20))
PATH = "/home/user/payload"
OUTSIDE = (sys.argv[1], int(sys.argv[2]))


def receive(source: socket.socket, size: int, file: BinaryIO | None = None) -> None:
    buffer = memoryview(bytearray(1 << 20))
    while size:
        count = source.recv_into(buffer, min(size, len(buffer)))
        if not count:
            raise EOFError
        if file:
            file.write(buffer[:count])
        size -= count


def answer(connection: socket.socket, verb: bytes, size: int) -> None:
    """The reply's head also invites the bytes of `write` and `discard`. One byte confirms them."""
    connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
    if verb == b"zeros":
        for sent in range(0, size, len(ZEROS)):
            connection.sendall(ZEROS[: size - sent])
        return
    if verb == b"read":
        with open(PATH, "rb") as file:
            connection.sendfile(file, 0, size)
        return
    if verb == b"write":
        with open(PATH, "wb") as target:
            receive(connection, size, target)
    elif verb == b"discard":
        receive(connection, size)
    else:
        with socket.create_connection(OUTSIDE) as outside:
            receive(outside, size)
    connection.sendall(b".")


def serve(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with connection, connection.makefile("rb") as lines:
        for request in lines:
            _, verb, size = request.split()[1].split(b"/")
            while lines.readline().strip():
                pass
            answer(connection, verb, int(size))


with socket.create_server(("", 8000)) as server:
    print("listening", flush=True)
    while True:
        threading.Thread(target=serve, args=(server.accept()[0],), daemon=True).start()
