"""The one thread that does all of this package's I/O, and the ways into it.

Connections, heartbeats and clean-up live on its event loop. So they go on while the caller's loop
is blocked, or after it has closed, and every object can be used from any thread or loop.
"""

import asyncio
import atexit
import concurrent.futures
import functools
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

type Undo = Callable[[], Awaitable[object]]

EXIT_WAIT = 10.0

log = logging.getLogger("coppice")
#: Sockets and pipes that a forked child must neither use nor keep open.
private_descriptors: set[int] = set()

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_inherited: list[object] = []
_tasks: set[asyncio.Task[Any]] = set()
_cleanups: set[asyncio.Task[Any]] = set()
_undos: ContextVar[list[Undo]] = ContextVar("undos")


def _running_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            # Not the installed policy's loop: uvloop's does not survive a fork.
            loop = asyncio.SelectorEventLoop()
            threading.Thread(target=loop.run_forever, name="coppice", daemon=True).start()
            _loop = loop
        return _loop


class _Job[T]:
    """One public call, from the caller's thread to the I/O thread and back."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self.outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self.outcome.set_running_or_notify_cancel()
        self._work = work
        self._undos: list[Undo] = []
        self._task: asyncio.Task[None] | None = None
        self._loop = _running_loop()

    def start(self) -> None:
        self._loop.call_soon_threadsafe(self._begin)

    def abandon_unless_raised(self, error: BaseException) -> None:
        if not (self.outcome.done() and self.outcome.exception() is error):
            self._loop.call_soon_threadsafe(lambda: clean_up(self._abandon()))

    def _begin(self) -> None:
        self._task = spawn(self._run())

    async def _run(self) -> None:
        _undos.set(self._undos)
        try:
            self.outcome.set_result(await self._work())
        except Exception as error:
            self.outcome.set_exception(error)

    async def _abandon(self) -> None:
        # This task is younger than the job's, which so has taken its first step.
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
            await asyncio.gather(*(undo() for undo in self._undos))


def wait[T](work: Callable[[], Awaitable[T]]) -> T:
    """Blocks until the I/O thread has done `work`. KeyboardInterrupt abandons it."""
    job = _Job(work)
    try:
        job.start()
        return job.outcome.result()
    except BaseException as error:
        job.abandon_unless_raised(error)
        raise


def public[**P, T](method: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Makes a coroutine function run on the I/O thread. Cancelling abandons it."""

    @functools.wraps(method)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if asyncio.get_running_loop() is _loop:
            return await method(*args, **kwargs)
        job = _Job(lambda: method(*args, **kwargs))
        try:
            job.start()
            return await asyncio.wrap_future(job.outcome)
        except BaseException as error:
            job.abandon_unless_raised(error)
            raise

    return call


def if_abandoned(undo: Undo) -> None:
    """Runs `undo` if the caller gives up on this call, even if its result was on the way."""
    _undos.get().append(undo)


def spawn[T](work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def clean_up(work: Awaitable[object]) -> asyncio.Task[None]:
    """Does `work` in the background, and logs its failure. The interpreter's exit waits for it."""

    async def logged() -> None:
        try:
            await work
        except Exception as error:
            log.warning("could not clean up: %s", error)

    task = spawn(logged())
    _cleanups.add(task)
    task.add_done_callback(_cleanups.discard)
    return task


async def finish(work: Awaitable[object]) -> None:
    """Waits for clean-up that goes on if the caller gives up."""
    await asyncio.shield(clean_up(work))


async def made[T](
    work: Coroutine[Any, Any, T], undo: Callable[[T], Awaitable[object]] | None = None
) -> T:
    """Waits for work that must not stop halfway. If abandoned, it is finished and then undone."""
    task = spawn(work)

    async def undo_once_made() -> None:
        await asyncio.wait([task])
        if not task.exception() and undo:
            await undo(task.result())

    if_abandoned(undo_once_made)
    return await asyncio.shield(task)


def require_process(pid: int, what: str) -> None:
    if pid != os.getpid():
        raise RuntimeError(f"{what} can be read only in the process that made it")


@atexit.register
def _await_cleanups() -> None:
    async def drain() -> None:
        while _cleanups:
            await asyncio.wait(_cleanups)

    if _loop:
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(drain(), _loop).result(EXIT_WAIT)


def _start_afresh() -> None:
    """The child of a fork has no I/O thread, and shares its parent's sockets."""
    global _lock, _loop
    # Kept, so that no finalizer acts on what the parent still uses.
    _inherited.extend([_loop, *_tasks])
    _lock, _loop = threading.Lock(), None
    _tasks.clear()
    _cleanups.clear()
    # Replaced and not closed, so that the numbers which the kept objects hold are not reused.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in private_descriptors:
        os.dup2(null, descriptor, inheritable=False)
    os.close(null)
    private_descriptors.clear()


os.register_at_fork(after_in_child=_start_afresh)
