"""Calls, and their repetition. Callers make each one safe to repeat, by a key or an offset."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from urllib.parse import unquote

from google.protobuf.message import Message

from coppice import _pool, errors, v1
from coppice._http2 import Stream
from coppice._method import Method
from coppice._settings import Settings
from coppice.errors import ConnectionLost, CoppiceError, LeaseLost, Unavailable, Unreachable
from coppice.types import EndCause

CHUNK_BYTES = 256 << 10
LARGEST_REQUEST = 4 << 20
FIRST_DELAY, LONGEST_DELAY = 0.02, 1.0
# A wrong URL should not take a minute to show.
FIRST_CONTACT_PATIENCE = 3.0
# What gRPC makes of a stream that was cut short, or of a proxy that lost the server.
CUT_SHORT = {None, "1", "2", "13", "14"}

# Not the module's generator, which a trainer seeds and expects to have for itself.
_jitter = random.SystemRandom()


class Replies[Reply: Message]:
    def __init__(self, stream: Stream, kind: type[Reply]) -> None:
        self._stream, self._kind = stream, kind

    async def accepted(self) -> None:
        """Waits for the response's headers."""
        await self._stream.answered()
        if self._stream.ended and not self._stream.unread:
            self._raise_failure()

    def __aiter__(self) -> Replies[Reply]:
        return self

    async def __anext__(self) -> Reply:
        message = await self._stream.receive()
        if message is None:
            self._raise_failure()
            raise StopAsyncIteration
        return self._kind.FromString(message)

    async def only(self) -> Reply:
        async for reply in self:
            # Reading to the end spares the server a reset.
            await self._stream.receive()
            return reply
        raise ConnectionLost("the call ended without a reply")

    def _raise_failure(self) -> None:
        headers = self._stream.headers
        status, message = headers.get("grpc-status"), unquote(headers.get("grpc-message", ""))
        if status == "0":
            return
        if reason := headers.get("coppice-reason"):
            error = errors.from_reason(reason, message, headers.get("coppice-retryable") == "true")
            error.started = {"true": True, "false": False}.get(headers.get("coppice-started", ""))
            raise error
        http = headers.get(":status", "200")
        if status in CUT_SHORT and http in ("200", "429", "502", "503", "504"):
            raise ConnectionLost(message or "the call was cut short")
        message = f"unexpected answer: HTTP status {http}, gRPC status {status} {message}"
        raise errors.from_reason("PROTOCOL", message.strip(), retryable=False)


@dataclass
class Rpc:
    """A server, and the lease on whose behalf it is called. Handles share one, and it pickles."""

    settings: Settings
    retry_for: float
    lease_id: str = ""
    lease_lost: LeaseLost | None = None

    @asynccontextmanager
    async def open[Request: Message, Reply: Message](
        self,
        method: Method[Request, Reply],
        request: Request,
        more: Iterable[Request] = (),
        pool: _pool.Pool | None = None,
    ) -> AsyncIterator[Replies[Reply]]:
        """One attempt. Leaving the block hangs up."""
        message = request.SerializeToString()
        if len(message) > LARGEST_REQUEST:
            raise errors.from_reason("INVALID_ARGUMENT", "the request is over 4 MiB", False)
        async with (pool or _pool.shared(self.settings)).stream(method.path) as stream:
            for following in more:
                if stream.ended:
                    break
                await stream.send(message, last=False)
                message = following.SerializeToString()
            await stream.send(message, last=True)
            yield Replies(stream, method.reply)

    async def once[Request: Message, Reply: Message](
        self, method: Method[Request, Reply], request: Request, more: Iterable[Request] = ()
    ) -> Reply:
        async with self.open(method, request, more) as replies:
            return await replies.only()

    async def call[Request: Message, Reply: Message](
        self, method: Method[Request, Reply], request: Request
    ) -> Reply:
        sandbox_id = getattr(request, "sandbox_id", "")
        return await self.repeat(lambda _: self.once(method, request), sandbox_id)

    async def repeat[T](
        self, attempt: Callable[[Retries], Awaitable[T]], sandbox_id: str = ""
    ) -> T:
        retries = Retries(self, sandbox_id)
        while True:
            try:
                return await attempt(retries)
            except CoppiceError as error:
                await retries.after(error)

    def require_lease(self) -> None:
        if lost := self.lease_lost:
            raise errors.from_reason(lost.reason, lost.args[0], retryable=False)

    @property
    def taken_over(self) -> bool:
        return self.lease_lost is not None and self.lease_lost.reason == "LEASE_TAKEN"


class Retries:
    """The waits between one call's attempts, since its last sign of progress."""

    def __init__(self, rpc: Rpc, sandbox_id: str = "") -> None:
        self._rpc, self._sandbox_id = rpc, sandbox_id
        #: An earlier attempt may have had an effect.
        self.in_doubt = False
        self.progressed()

    def progressed(self) -> None:
        self._spent, self._failures, self._began = 0.0, 0, time.monotonic()

    async def after(self, error: CoppiceError) -> None:
        """Waits for the next attempt, or raises if there should be none."""
        # Time that an attempt spent in a queue, or waiting for output, was no outage.
        self._spent += min(time.monotonic() - self._began, _pool.CONNECT_TIMEOUT)
        self._failures += 1
        if not isinstance(error, Unavailable) or self._exhausted(error):
            raise await self._explained(error)
        self.in_doubt |= not error.retryable
        delay = min(FIRST_DELAY * 2 ** min(self._failures, 10), LONGEST_DELAY)
        delay *= _jitter.uniform(0.5, 1)
        await asyncio.sleep(delay)
        self._spent += delay
        self._began = time.monotonic()

    def _exhausted(self, error: CoppiceError) -> bool:
        settings, patience = self._rpc.settings, self._rpc.retry_for
        if isinstance(error, Unreachable) and not _pool.shared(settings).ever_connected:
            patience = min(patience, FIRST_CONTACT_PATIENCE)
        return self._spent >= patience and self._failures >= len(settings.gateways)

    async def _explained(self, error: CoppiceError) -> CoppiceError:
        if isinstance(error, errors.SandboxEnded) and self._sandbox_id:
            reference = v1.SandboxRef(sandbox_id=self._sandbox_id)
            with suppress(CoppiceError):
                found = await self._rpc.repeat(
                    lambda _: self._rpc.once(v1.Sandboxes.Get, reference)
                )
                error.cause = EndCause(found.end_cause)
            if error.cause is EndCause.GUEST_STOPPED:
                stopped = errors.GuestStopped(*error.args)
                stopped.started = error.started
                error = stopped
        if self.in_doubt:
            error.retryable = False
            error.started = error.started or None
        return error
