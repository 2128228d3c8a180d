"""HTTP/2 connections, and gRPC's framing on them.

grpcio is not used because its threads do not survive a fork, which trainers do all the time.
"""

import asyncio
from collections import deque

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from coppice import _io
from coppice.errors import ConnectionLost, Unreachable

STREAM_WINDOW = 1 << 20
# More than all its streams' windows together, so that an unread stream never stalls another.
CONNECTION_WINDOW = 1 << 30
LARGEST_MESSAGE = 64 << 20
TICK = 10.0
SILENT_TICKS = 2
IDLE_TICKS = 6


class Stream:
    """One call. A single task at a time uses it."""

    def __init__(self, connection: Connection, number: int) -> None:
        self._connection, self._number = connection, number
        self._buffer = bytearray()
        self.unread: deque[tuple[bytes, int]] = deque()
        #: The response's headers, and then its trailers too.
        self.headers: dict[str, str] = {}
        self.ended = False
        self.changed = asyncio.Event()

    async def _change(self) -> None:
        self.changed.clear()
        await self.changed.wait()

    async def send(self, message: bytes, last: bool) -> None:
        """Sends nothing more once the call has ended. Its response then tells why."""
        connection, h2 = self._connection, self._connection.h2
        rest = memoryview(b"\0" + len(message).to_bytes(4, "big") + message)
        while rest and not self.ended:
            room = min(h2.local_flow_control_window(self._number), h2.max_outbound_frame_size)
            if room <= 0 or connection.congested:
                await self._change()
                continue
            part, rest = rest[:room], rest[room:]
            h2.send_data(self._number, bytes(part), end_stream=last and not rest)
            connection.flush()

    async def answered(self) -> None:
        while not (self.headers or self.ended):
            await self._change()

    async def receive(self) -> bytes | None:
        """The next whole message, or None at the end."""
        prefix = await self._read(5)
        if prefix is None:
            return None
        size = int.from_bytes(prefix[1:], "big")
        if prefix[0] or size > LARGEST_MESSAGE:
            raise ConnectionLost("the answer is not gRPC")
        return await self._read(size)

    async def _read(self, size: int) -> bytes | None:
        while len(self._buffer) < size:
            if self.unread:
                data, window = self.unread.popleft()
                self._buffer += data
                self._connection.acknowledge(self._number, window)
            elif self.ended:
                return None
            else:
                await self._change()
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def close(self) -> None:
        self._connection.release(self._number)


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.h2 = H2Connection(H2Configuration(header_encoding=None))
        #: Set once the server has shown that it speaks HTTP/2, or is gone.
        self.greeted = asyncio.Event()
        #: Why it is closed.
        self.closed: str | None = None
        self.congested = False
        self._streams: dict[int, Stream] = {}
        self._transport: asyncio.Transport | None = None
        self._silent_ticks = self._idle_ticks = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self._descriptor = transport.get_extra_info("socket").fileno()
        _io.private_descriptors.add(self._descriptor)
        self.h2.initiate_connection()
        self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW})
        self.h2.increment_flow_control_window(CONNECTION_WINDOW)
        self.flush()
        self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(str(exc or "the server closed the connection"))

    def close(self, why: str) -> None:
        if self.closed:
            return
        self.closed = why
        if self._transport:
            _io.private_descriptors.discard(self._descriptor)
            self._timer.cancel()
            self._transport.abort()
        self.greeted.set()
        for stream in self._streams.values():
            stream.ended = True
        self._wake_all()

    def _tick(self) -> None:
        # Ticks are counted, not seconds, so that time without the GIL is not taken for silence.
        self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)
        self._silent_ticks += 1
        self._idle_ticks = 0 if self._streams else self._idle_ticks + 1
        if self._silent_ticks > SILENT_TICKS:
            self.close("the server does not answer pings")
        elif self._idle_ticks > IDLE_TICKS:
            self.close("it was idle")
        else:
            self.h2.ping(bytes(8))
            self.flush()

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self._wake_all()

    def _wake_all(self) -> None:
        for stream in self._streams.values():
            stream.changed.set()

    def flush(self) -> None:
        data = self.h2.data_to_send()
        if data and self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def data_received(self, data: bytes) -> None:
        self._silent_ticks = 0
        try:
            for event in self.h2.receive_data(data):
                self._handle(event)
        except H2Error as error:
            self.close(f"the server does not speak HTTP/2: {error!r}")
        self.flush()

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.ConnectionTerminated):
            self.close("the server is going away")
        elif isinstance(event, events.RemoteSettingsChanged):
            self.greeted.set()
            self._wake_all()
        elif isinstance(event, events.WindowUpdated) and not event.stream_id:
            self._wake_all()
        elif stream := self._streams.get(getattr(event, "stream_id", 0)):
            if isinstance(event, events.ResponseReceived | events.TrailersReceived):
                for name, value in event.headers:
                    stream.headers[name.decode("latin-1")] = value.decode("latin-1")
            elif isinstance(event, events.DataReceived):
                stream.unread.append((event.data, event.flow_controlled_length))
            elif isinstance(event, events.StreamEnded | events.StreamReset):
                stream.ended = True
            stream.changed.set()

    def open(self, headers: list[tuple[str, str]]) -> Stream:
        if self.closed:
            raise Unreachable(self.closed)
        try:
            number = self.h2.get_next_available_stream_id()
            self.h2.send_headers(number, headers)
        except H2Error as error:
            self.close(repr(error))
            raise Unreachable(self.closed) from None
        self._idle_ticks = 0
        stream = self._streams[number] = Stream(self, number)
        return stream

    def acknowledge(self, number: int, window: int) -> None:
        if not self.closed:
            self.h2.acknowledge_received_data(window, number)
            self.flush()

    def release(self, number: int) -> None:
        stream = self._streams.pop(number)
        state = self.h2.streams.get(number)
        if not self.closed and state and state.open:
            self.h2.reset_stream(number, ErrorCodes.CANCEL)
        self.acknowledge(number, sum(window for _, window in stream.unread))
