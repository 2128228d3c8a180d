"""Connections to whichever gateway answers."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from coppice import _io
from coppice._http2 import Connection, Stream
from coppice._settings import Gateway, Settings
from coppice.errors import ConnectionLost, Unavailable, Unreachable

CONNECT_TIMEOUT = 5.0
# h2's work for each call grows with the calls on its connection.
CALLS_PER_CONNECTION = 100


@dataclass
class _Line:
    gateway: Gateway
    connection: Connection
    dialing: asyncio.Task[None]
    calls: int = 0


class Pool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Shuffled, so that many trainers spread over the gateways.
        self._gateways = random.SystemRandom().sample(settings.gateways, len(settings.gateways))
        self._tls = settings.tls()
        self._lines: list[_Line] = []
        self.ever_connected = False

    @asynccontextmanager
    async def stream(self, path: str) -> AsyncIterator[Stream]:
        """Opens a call on the current gateway. If that is unavailable, the next takes its place."""
        line = self._line()
        gateway = line.gateway
        line.calls += 1
        try:
            await asyncio.shield(line.dialing)
            if why := line.connection.closed:
                raise Unreachable(f"cannot reach {gateway}: {why}")
            stream = line.connection.open(
                [
                    (":method", "POST"),
                    (":scheme", gateway.scheme),
                    (":authority", gateway.authority),
                    (":path", path),
                    ("te", "trailers"),
                    ("content-type", "application/grpc"),
                    ("user-agent", "coppice-python"),
                    ("authorization", f"Bearer {self._settings.api_key}"),
                ]
            )
            try:
                yield stream
            except ConnectionLost as error:
                why = line.connection.closed or error.args[0]
                raise ConnectionLost(f"lost the connection to {gateway}: {why}") from None
            finally:
                stream.close()
        except Unavailable:
            if gateway == self._gateways[0]:
                self.move_on()
            raise
        finally:
            line.calls -= 1

    def move_on(self) -> None:
        self._gateways.append(self._gateways.pop(0))

    def close(self) -> None:
        for line in self._lines:
            line.dialing.cancel()
            line.connection.close("the client closed it")

    def _line(self) -> _Line:
        gateway = self._gateways[0]
        for line in self._lines:
            usable = line.calls < CALLS_PER_CONNECTION and not line.connection.closed
            if usable and line.gateway is gateway:
                return line
        connection = Connection()
        line = _Line(gateway, connection, _io.spawn(self._dial(gateway, connection)))
        self._lines = [*(old for old in self._lines if not old.connection.closed), line]
        return line

    async def _dial(self, gateway: Gateway, connection: Connection) -> None:
        tls = self._tls if gateway.scheme == "https" else None
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await loop.create_connection(
                    lambda: connection, gateway.host, gateway.port, ssl=tls
                )
                await connection.greeted.wait()
            self.ever_connected |= not connection.closed
        except TimeoutError:
            connection.close(f"no answer within {CONNECT_TIMEOUT:g} s")
        except Exception as error:
            connection.close(str(error) or repr(error))


# By loop, so that the child of a fork makes its own.
_shared: dict[tuple[asyncio.AbstractEventLoop, Settings], Pool] = {}


def shared(settings: Settings) -> Pool:
    key = (asyncio.get_running_loop(), settings)
    if key not in _shared:
        _shared[key] = Pool(settings)
    return _shared[key]
