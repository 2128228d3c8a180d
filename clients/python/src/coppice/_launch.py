"""Starts sandboxes exactly once, however often the request has to be sent."""

import asyncio
import time
from collections import deque

from coppice import _convert, _io, errors, v1
from coppice._rpc import Retries, Rpc
from coppice._sweep import delete, sweep
from coppice.errors import ConnectionLost, CoppiceError, Unavailable

LaunchRequest = v1.CreateRequest | v1.CreateBatchRequest | v1.ForkRequest


class Launch:
    """One create, batch or fork, which runs in the background until it is done or stopped."""

    def __init__(self, rpc: Rpc, request: LaunchRequest) -> None:
        rpc.require_lease()
        self._rpc, self._request = rpc, request
        keyed = request.create if isinstance(request, v1.CreateBatchRequest) else request
        self._key = keyed.idempotency_key = _convert.key()
        keyed.options.labels[_convert.LAUNCH_LABEL] = self._key
        self._queueing = keyed.options.queueing
        self._wait_until = time.monotonic() + _convert.seconds(self._queueing.max_wait)
        self._count = 1 if isinstance(request, v1.CreateRequest) else request.count
        self._ids: dict[int, str] = {}
        self._failures: dict[int, CoppiceError] = {}
        self._in_doubt = False
        self._changed = asyncio.Event()
        #: Started, and not taken yet.
        self.ready: deque[v1.Sandbox] = deque()
        #: Those that their owner has deleted.
        self.deleted: set[str] = set()
        self._task = _io.spawn(self._run())
        self._task.add_done_callback(lambda _: self._changed.set())
        _io.if_abandoned(self.close)

    async def more(self) -> bool:
        """Waits until one is ready or all have come. A failure is raised after all the others."""
        while not (self.ready or self._task.done()):
            self._changed.clear()
            await self._changed.wait()
        if self.ready or self._task.cancelled():
            return bool(self.ready)
        if failure := self._task.result():
            raise failure
        return False

    async def close(self) -> None:
        """Leaves the queue, and deletes all that it started."""
        self.ready.clear()
        interrupted = self._task.cancel() and len(self._ids) < self._count
        await asyncio.wait([self._task])
        sweeps = [self._sweep()] if interrupted else []
        left = set() if self._rpc.taken_over else set(self._ids.values()) - self.deleted
        await asyncio.gather(*sweeps, *(delete(self._rpc, each) for each in left))
        self.deleted |= left

    async def _run(self) -> CoppiceError | None:
        request, source = self._request, ""
        if isinstance(request, v1.ForkRequest):
            source = request.graft.sandbox_id or request.sandbox_id
        try:
            await self._rpc.repeat(self._attempt, source)
        except CoppiceError as error:
            if self._in_doubt or (isinstance(error, Unavailable) and not error.retryable):
                self._sweep()
            return error
        return None

    async def _attempt(self, retries: Retries) -> None:
        request, rpc = self._request, self._rpc
        self._in_doubt = retries.in_doubt
        if self._queueing.HasField("max_wait"):
            left = max(self._wait_until - time.monotonic(), 0)
            self._queueing.max_wait.FromNanoseconds(round(left * 1e9))
        if isinstance(request, v1.CreateRequest):
            self._take(v1.ForkResult(sandbox=await rpc.once(v1.Sandboxes.Create, request)))
            return

        self._failures.clear()
        if isinstance(request, v1.ForkRequest):
            call = rpc.open(v1.Sandboxes.Fork, request)
        else:
            call = rpc.open(v1.Sandboxes.CreateBatch, request)
        try:
            async with call as results:
                async for result in results:
                    if self._take(result):
                        retries.progressed()
        except CoppiceError:
            if len(self._ids) < max(self._count, 1):
                raise
        if self._failures:
            # One that may pass goes first, as it makes a repeat worth while.
            raise max(self._failures.values(), key=lambda each: isinstance(each, Unavailable))
        if len(self._ids) < self._count:
            raise ConnectionLost("the call ended before all its sandboxes had come")

    def _take(self, result: v1.ForkResult) -> bool:
        """Whether it is a new sandbox."""
        if result.index in self._ids:
            # A repeat starts a sandbox anew once the server has forgotten its deletion.
            if result.sandbox.id in self.deleted:
                _io.clean_up(delete(self._rpc, result.sandbox.id))
            return False
        if result.HasField("failure"):
            failed = result.failure
            error = errors.from_reason(failed.reason, failed.message, failed.retryable)
            self._failures[result.index] = error
            return False
        self._ids[result.index] = result.sandbox.id
        self.ready.append(result.sandbox)
        self._changed.set()
        return True

    def _sweep(self) -> asyncio.Task[None]:
        return _io.clean_up(sweep(self._rpc, self._key, set(self._ids.values())))
