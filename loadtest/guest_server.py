"""Runs in the guest. Answers `GET /N` with N zero bytes, doing as little else as it can."""

import socket
import threading

ZEROS = memoryview(bytes(1 << 20))


def serve(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with connection, connection.makefile("rb") as lines:
        for request in lines:
            size = int(request.split()[1][1:])
            while lines.readline().strip():
                pass
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
            for sent in range(0, size, len(ZEROS)):
                connection.sendall(ZEROS[: size - sent])


with socket.create_server(("127.0.0.1", 8000)) as server:
    print("listening", flush=True)
    while True:
        threading.Thread(target=serve, args=(server.accept()[0],), daemon=True).start()
