"""Follows a command's events by offset, so that a dropped connection loses and repeats nothing."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator

from coppice import _convert, v1
from coppice._rpc import Retries, Rpc
from coppice.errors import ConnectionLost, CoppiceError, GuestStopped
from coppice.types import Chunk, Outcome, Output, Result

# The guest chooses how much it writes, and how many gaps it claims.
KEPT_BYTES = 32 << 20
KEPT_GAPS = 256


class _Collected:
    def __init__(self) -> None:
        self.data = bytearray()
        self.gaps: dict[int, int] = {}

    def add(self, chunk: Chunk) -> None:
        self._skip(chunk.skipped)
        room = KEPT_BYTES - len(self.data) if len(self.gaps) < KEPT_GAPS else 0
        self.data += chunk.data[:room]
        self._skip(len(chunk.data) - room)

    def _skip(self, length: int) -> None:
        if length > 0:
            self.gaps[len(self.data)] = self.gaps.get(len(self.data), 0) + length

    def output(self) -> Output:
        return Output(bytes(self.data), tuple(self.gaps.items()))


class _Position:
    def __init__(self, sandbox_id: str, command_id: str) -> None:
        self.attach = v1.AttachRequest(sandbox_id=sandbox_id, command_id=command_id)
        #: Until the command is known to have started.
        self.start: v1.ExecRequest | None = None
        self.exit: v1.Exit | None = None


async def _events(rpc: Rpc, position: _Position) -> AsyncGenerator[Chunk | None]:
    """Yields None once the command has started. It holds no reference to its reader."""
    attach = position.attach
    retries = Retries(rpc, attach.sandbox_id)
    while True:
        if position.start:
            call = rpc.open(v1.Commands.Exec, position.start)
        else:
            call = rpc.open(v1.Commands.Attach, attach)
        try:
            async with call as events:
                async for event in events:
                    retries.progressed()
                    if event.HasField("exit"):
                        position.exit = event.exit
                        return
                    if event.HasField("stdout"):
                        attach.stdout_offset = event.stdout.offset + len(event.stdout.data)
                        yield Chunk("stdout", event.stdout.data, event.stdout.skipped)
                    elif event.HasField("stderr"):
                        attach.stderr_offset = event.stderr.offset + len(event.stderr.data)
                        yield Chunk("stderr", event.stderr.data, event.stderr.skipped)
                    elif position.start:
                        position.start = None
                        yield None
                raise ConnectionLost("the command's events ended before its exit")
        except CoppiceError as error:
            if position.start and error.reason == "UNREACHABLE":
                error.started = False
            await retries.after(error)


class Reader:
    """After an error or a cancellation, the next read carries on where the last one stopped."""

    def __init__(
        self, rpc: Rpc, sandbox_id: str, command_id: str, start: v1.ExecRequest | None
    ) -> None:
        self._rpc, self._position = rpc, _Position(sandbox_id, command_id)
        self._position.start = start
        self._events: AsyncGenerator[Chunk | None] | None = None
        self._turn = asyncio.Lock()
        self._collected = {"stdout": _Collected(), "stderr": _Collected()}
        self.unread: deque[Chunk] = deque()

    @property
    def started(self) -> bool:
        return self._position.start is None

    @property
    def ended(self) -> bool:
        return self._position.exit is not None

    async def advance(self) -> None:
        """Takes in one event."""
        async with self._turn:
            if self.ended or self.unread:
                return
            events, self._events = self._events or _events(self._rpc, self._position), None
            try:
                if chunk := await anext(events, None):
                    self.unread.append(chunk)
                self._events = events
            except GuestStopped:
                self._position.exit = v1.Exit(outcome="OUTCOME_GUEST_STOPPED")
            except CoppiceError as error:
                error.command_id = self._position.attach.command_id
                if self.started:
                    error.started, error.retryable = True, False
                raise

    async def next(self) -> Chunk | None:
        while not (self.unread or self.ended):
            await self.advance()
        return self.unread.popleft() if self.unread else None

    async def result(self) -> Result:
        while chunk := await self.next():
            self._collected[chunk.stream].add(chunk)
        ending = self._position.exit
        assert ending
        outcome = Outcome(ending.outcome)
        stopped = outcome is Outcome.GUEST_STOPPED
        return Result(
            outcome=outcome,
            code=-1 if stopped else ending.code,
            signal=0 if stopped else ending.signal,
            stdout=self._collected["stdout"].output(),
            stderr=self._collected["stderr"].output(),
            run_time=_convert.seconds(ending.run_time),
            queued=_convert.seconds(ending.queued),
            peak_memory_bytes=ending.peak_memory_bytes,
        )
