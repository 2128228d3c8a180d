"""Lifecycle events, across dropped connections."""

import asyncio
import os
import time
from collections import OrderedDict
from typing import Self

from coppice import _convert, _io, v1
from coppice._rpc import Retries, Rpc
from coppice.errors import ConnectionLost, CoppiceError
from coppice.types import Event

# Nodes' events overtake each other, so a new connection begins this far before the latest seen.
OVERLAP_NANOS = 30 * 10**9
REMEMBERED = 100_000
BUFFERED = 1024


class AsyncEvents:
    """An endless iterator of events. As a context manager it hangs up at the end of the block."""

    def __init__(self, rpc: Rpc, request: v1.WatchEventsRequest) -> None:
        self._request, self._pid = request, os.getpid()
        self._since = request.since.ToNanoseconds() or time.time_ns()
        self._seen: OrderedDict[tuple[str, int, int], None] = OrderedDict()
        self._unread: list[Event] = []
        self._accepted = False
        self._changed, self._drained = asyncio.Event(), asyncio.Event()
        self._task = _io.spawn(self._run(rpc))
        self._task.add_done_callback(lambda _: self._changed.set())

    def __aiter__(self) -> Self:
        return self

    @_io.public
    async def __anext__(self) -> Event:
        _io.require_process(self._pid, "an event stream")
        while not self._unread:
            await self._change()
        event = self._unread.pop(0)
        self._drained.set()

        async def put_back() -> None:
            self._unread.insert(0, event)

        _io.if_abandoned(put_back)
        return event

    @_io.public
    async def close(self) -> None:
        if self._pid == os.getpid():
            self._task.cancel()
            await asyncio.wait([self._task])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _begun(self) -> None:
        while not self._accepted:
            await self._change()

    async def _change(self) -> None:
        if self._task.cancelled():
            raise StopAsyncIteration
        if self._task.done():
            raise self._task.result()
        self._changed.clear()
        await self._changed.wait()

    async def _run(self, rpc: Rpc) -> CoppiceError:
        retries = Retries(rpc)
        while True:
            try:
                await self._follow(rpc, retries)
            except CoppiceError as error:
                try:
                    await retries.after(error)
                except CoppiceError as last:
                    return last

    async def _follow(self, rpc: Rpc, retries: Retries) -> None:
        if self._accepted:
            self._request.since.FromNanoseconds(self._since)
        async with rpc.open(v1.Events.Watch, self._request) as messages:
            await messages.accepted()
            retries.progressed()
            self._accepted = True
            self._changed.set()
            async for message in messages:
                await self._take(message)
            raise ConnectionLost("the events ended")

    async def _take(self, message: v1.Event) -> None:
        at = message.at.ToNanoseconds()
        # A gap has no number of its own.
        identity = (message.sandbox_id, message.epoch, message.sequence or at)
        if identity in self._seen:
            return
        self._seen[identity] = None
        if len(self._seen) > REMEMBERED:
            self._seen.popitem(last=False)
        self._since = max(self._since, at - OVERLAP_NANOS)
        self._unread.append(_convert.event(message))
        self._changed.set()
        while len(self._unread) >= BUFFERED:
            self._drained.clear()
            await self._drained.wait()
