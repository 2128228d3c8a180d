"""A TCP proxy on loopback that resets connections."""

import random
import select
import socket
import struct
import threading
from contextlib import suppress


class Proxy:
    """Each connection carries a random number of bytes, from `lifetimes`, and is then reset."""

    def __init__(self, port, lifetimes=(1 << 40, 1 << 40)):
        self.drops = self.connections = 0
        self.lifetimes = lifetimes
        #: Requests still arrive, and their replies are thrown away.
        self.deaf = False
        self._port, self._random = port, random.Random(6)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self._open = set()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self):
        for each in list(self._open):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections += 1
                arguments = (near, self._random.randint(*self.lifetimes))
                threading.Thread(target=self._carry, args=arguments, daemon=True).start()

    def _carry(self, near, left):
        self._open.add(near)
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._port)) as far:
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            while left > 0:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(min(left, 1 << 16))):
                    break
                if source is near or not self.deaf:
                    (far if source is near else near).sendall(data)
                left -= len(data)
            self.drops += left <= 0
        self._open.discard(near)
