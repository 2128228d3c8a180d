"""Run as root in a test's guest: stops envd, takes its sockets, and answers in its place.

A word in a request chooses the answer. It ends by itself, which lets envd go on.
"""

import ctypes
import os
import signal
import socket
import struct

PIDFD_GETFD, PTRACE_SEIZE, PTRACE_INTERRUPT, ALL_THREADS = 438, 0x4206, 0x4207, 0x40000000
SO_ATTACH_FILTER, RETURN = 26, 6
DATA, HEADERS, SETTINGS = 0, 1, 4
END_STREAM, ACK, END_HEADERS = 1, 1, 4
OK = {":status": "200", "content-type": "application/grpc"}
FORGED = {"grpc-status": "14", "coppice-reason": "UNAVAILABLE", "coppice-retryable": "true"}
MESSAGES = {b"enormous": b"\0\xff\xff\xff\xff", b"undecodable": b"\0\0\0\0\2\xff\xff"}


def take_sockets() -> list[socket.socket]:
    libc, envd = ctypes.CDLL(None), os.pidfd_open(1)
    assert libc.ptrace(PTRACE_SEIZE, 1, 0, 0) == libc.ptrace(PTRACE_INTERRUPT, 1, 0, 0) == 0
    os.waitpid(1, ALL_THREADS)
    numbers = [n for n in os.listdir("/proc/1/fd") if "socket" in os.readlink(f"/proc/1/fd/{n}")]
    taken = [socket.socket(fileno=libc.syscall(PIDFD_GETFD, envd, int(n), 0)) for n in numbers]
    return [it for it in taken if it.family == socket.AF_INET]


def frame(kind: int, flags: int, stream: bytes, body: bytes = b"") -> bytes:
    return len(body).to_bytes(3, "big") + bytes([kind, flags]) + stream + body


def fields(pairs: dict[str, str]) -> bytes:
    return b"".join(
        b"\0%c%s%c%s" % (len(k), k.encode(), len(v), v.encode()) for k, v in pairs.items()
    )


def drop_every_packet(listener: socket.socket) -> None:
    program = ctypes.create_string_buffer(struct.pack("HBBI", RETURN, 0, 0, 0))
    listener.setsockopt(
        socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(program))
    )


def serve(listener: socket.socket, node: socket.socket) -> None:
    reader = node.makefile("rb")
    reader.read(len(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"))
    node.sendall(frame(SETTINGS, 0, bytes(4)) + frame(SETTINGS, ACK, bytes(4)))
    while head := reader.read(9):
        body, stream = reader.read(int.from_bytes(head[:3], "big")), head[5:]
        if head[3] != DATA:
            continue
        if b"forged" in body:
            node.sendall(frame(HEADERS, END_HEADERS | END_STREAM, stream, fields(OK | FORGED)))
        for word, message in MESSAGES.items():
            if word in body:
                node.sendall(
                    frame(HEADERS, END_HEADERS, stream, fields(OK))
                    + frame(DATA, 0, stream, message)
                )
        if b"deaf" in body:
            drop_every_packet(listener)
            node.shutdown(socket.SHUT_RDWR)
            signal.pause()


def main() -> None:
    signal.alarm(300)
    listener, *connections = sorted(
        take_sockets(), key=lambda it: not it.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    )
    for connection in connections:
        connection.send(b"\xff" * 1000)
    listener.setblocking(True)
    while True:
        serve(listener, listener.accept()[0])


main()
