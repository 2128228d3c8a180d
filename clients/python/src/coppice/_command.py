"""Commands, which belong to their sandbox and not to a connection."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from coppice import _convert, _io, v1
from coppice._output import Reader
from coppice._rpc import CHUNK_BYTES, Rpc
from coppice.errors import CoppiceError, GuestError, NotFound, SandboxEnded, SandboxPaused
from coppice.types import Chunk, CommandOptions, Result

# A request that was on its way when its caller gave up may start the command a moment later.
KILL_AGAIN_AFTER = (0.5, 2.0)


def _request(
    sandbox_id: str, command: str | Sequence[str], options: CommandOptions
) -> v1.ExecRequest:
    _convert.require_known(options, CommandOptions.__optional_keys__)
    cap = options.get("cap")
    return v1.ExecRequest(
        sandbox_id=sandbox_id,
        command_id=_convert.key(),
        # A policy's empty action does nothing, as in a shell. The server would refuse it.
        script=(command or " ") if isinstance(command, str) else "",
        argv=None if isinstance(command, str) else command,
        user=options.get("user"),
        directory=options.get("cwd"),
        env=options.get("env"),
        timeout=_convert.duration(options.get("timeout")),
        tag=options.get("tag"),
        cap=v1.OutputCap(head_bytes=cap.head, tail_bytes=cap.tail) if cap else None,
    )


def encoded(data: bytes | str) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(data)


async def _start(rpc: Rpc, request: v1.ExecRequest) -> AsyncCommand:
    command = AsyncCommand(rpc, request.sandbox_id, request.command_id, request)
    _io.if_abandoned(command._stop)
    await command._reader.advance()
    return command


async def spawn(
    rpc: Rpc, sandbox_id: str, command: str | Sequence[str], options: CommandOptions
) -> AsyncCommand:
    request = _request(sandbox_id, command, options)
    request.keep_stdin_open = True
    return await _start(rpc, request)


async def run(
    rpc: Rpc,
    sandbox_id: str,
    command: str | Sequence[str],
    stdin: bytes | str,
    options: CommandOptions,
) -> Result:
    request, data = _request(sandbox_id, command, options), encoded(stdin)
    if len(data) <= CHUNK_BYTES:
        request.stdin = data
        return await (await _start(rpc, request)).wait()

    async def feed() -> None:
        # The command need not read it all, as `head` does not.
        with suppress(GuestError):
            await running.write(data)
            await running.close_stdin()

    request.keep_stdin_open = True
    running = await _start(rpc, request)
    feeding, waiting = _io.spawn(feed()), _io.spawn(running.wait())
    try:
        await asyncio.wait([feeding, waiting], return_when=asyncio.FIRST_COMPLETED)
        if not waiting.done():
            feeding.result()
        return await waiting
    except CoppiceError as error:
        error.started, error.retryable, error.command_id = True, False, running.id
        raise
    finally:
        feeding.cancel()
        waiting.cancel()
        await asyncio.gather(feeding, waiting, return_exceptions=True)


class AsyncCommand:
    """A command in a sandbox. Iterating gives its output as it comes.

    As a context manager it is killed at the end of the block, with all that it started.
    """

    def __init__(
        self, rpc: Rpc, sandbox_id: str, command_id: str, start: v1.ExecRequest | None = None
    ) -> None:
        self._rpc, self._sandbox_id, self._id = rpc, sandbox_id, command_id
        self._reader = Reader(rpc, sandbox_id, command_id, start)
        self._pid = os.getpid()
        # Of a command that was attached to, it has to be asked for.
        self._stdin_offset = len(start.stdin) if start else None
        self._stdin_turn = asyncio.Lock()

    def __repr__(self) -> str:
        return f"<AsyncCommand {self.id}>"

    @property
    def id(self) -> str:
        return self._id

    def __aiter__(self) -> Self:
        return self

    @_io.public
    async def __anext__(self) -> Chunk:
        _io.require_process(self._pid, "a command")
        chunk = await self._reader.next()
        if chunk is None:
            raise StopAsyncIteration

        async def put_back() -> None:
            self._reader.unread.appendleft(chunk)

        _io.if_abandoned(put_back)
        return chunk

    @_io.public
    async def wait(self) -> Result:
        """Waits for its end. The result has the output that iteration has not taken."""
        _io.require_process(self._pid, "a command")
        return await self._reader.result()

    @_io.public
    async def write(self, data: bytes | str) -> None:
        """Gives it input. This waits while the command is not reading."""
        data = encoded(data)
        async with self._stdin_turn:
            # Left unknown if this fails or is cancelled, since some of it may have been taken.
            offset, self._stdin_offset = self._stdin_offset, None
            if offset is None:
                offset = await self._send(v1.WriteStdinRequest())
            for start in range(0, len(data), CHUNK_BYTES):
                part = data[start : start + CHUNK_BYTES]
                await self._send(v1.WriteStdinRequest(offset=offset + start, data=part))
            self._stdin_offset = offset + len(data)

    @_io.public
    async def close_stdin(self) -> None:
        """It is no error if the command has stopped taking input."""
        async with self._stdin_turn:
            with suppress(GuestError):
                await self._send(v1.WriteStdinRequest(close=True))

    @_io.public
    async def kill(self, signal: int = 0) -> None:
        """Signals its whole process tree. Zero is SIGKILL, and returns once the tree is gone."""
        request = v1.KillRequest(sandbox_id=self._sandbox_id, command_id=self.id, signal=signal)
        # A second SIGINT can mean something else than the first, so only SIGKILL is repeated.
        await (self._rpc.once if signal else self._rpc.call)(v1.Commands.Kill, request)

    async def __aenter__(self) -> Self:
        return self

    @_io.public
    async def __aexit__(self, *exception: object) -> None:
        if self._pid == os.getpid() and not self._rpc.taken_over:
            await _io.finish(self._stop())

    async def _send(self, request: v1.WriteStdinRequest) -> int:
        request.sandbox_id, request.command_id = self._sandbox_id, self.id
        return (await self._rpc.call(v1.Commands.WriteStdin, request)).offset

    async def _stop(self) -> None:
        for delay in (0, *(() if self._reader.started else KILL_AGAIN_AFTER)):
            await asyncio.sleep(delay)
            try:
                await self.kill()
                return
            except (NotFound, SandboxEnded, SandboxPaused) as error:
                if error.reason != "COMMAND_NOT_FOUND":
                    return
