"""Keeps a lease alive for exactly as long as this process lives.

The I/O thread beats, but a trainer can hold the GIL for minutes inside one call to a C extension.
So a small process beats too, until its pipe from the trainer closes.
"""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from coppice import _io, v1
from coppice._pool import Pool
from coppice._rpc import Rpc
from coppice.errors import CoppiceError, LeaseLost
from coppice.types import LeaseInfo

BEATS_PER_TTL = 3
# It imports from the trainer's path, and not from the current directory as `-m` would.
_HELPER = "import sys; sys.path[:] = sys.argv[1:]; from coppice._heartbeat import main; main()"


async def beat(rpc: Rpc, lease: LeaseInfo, wanted: Callable[[], bool] = lambda: True) -> None:
    """Renews until the lease is lost. No outage makes it give up."""
    # Its own connection, so that it never waits behind an upload.
    pool = Pool(rpc.settings)
    period = lease.ttl / BEATS_PER_TTL

    async def renew() -> None:
        request = v1.LeaseRef(lease_id=lease.id, generation=lease.generation)
        async with rpc.open(v1.Leases.Renew, request, pool=pool) as replies:
            await replies.only()

    try:
        while wanted():
            began, rest = time.monotonic(), min(period / 4, 1.0)
            renewal = _io.spawn(renew())
            try:
                await asyncio.wait([renewal], timeout=min(max(period, 2.0), 10.0))
                if renewal.done():
                    renewal.result()
                    rest = period - (time.monotonic() - began)
                else:
                    pool.close()
                    pool.move_on()
            except LeaseLost as error:
                rpc.lease_lost = error
                return
            except CoppiceError as error:
                if error.reason == "UNAUTHENTICATED":
                    _io.log.warning("%s will lapse, as its key is refused: %s", lease.id, error)
                    return
                _io.log.debug("could not renew %s: %s", lease.id, error)
            finally:
                renewal.cancel()
            await asyncio.sleep(rest)
    finally:
        pool.close()


class Heartbeat:
    def __init__(self, rpc: Rpc, lease: LeaseInfo) -> None:
        self.pid = os.getpid()
        self._task = _io.spawn(self._run(rpc, lease))

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self, rpc: Rpc, lease: LeaseInfo) -> None:
        reading, writing = os.pipe()
        _io.private_descriptors.add(writing)
        helper = None
        try:
            # Through the pipe, since the key must not show in a list of processes.
            os.write(writing, pickle.dumps((rpc, lease, self.pid)))
            helper = _start_helper(reading)
            await beat(rpc, lease)
            _io.log.warning("%s", rpc.lease_lost)
        finally:
            _io.private_descriptors.discard(writing)
            os.close(writing)
            os.close(reading)
            if helper:
                helper.kill()
                threading.Thread(target=helper.wait, daemon=True).start()


def _start_helper(pipe: int) -> subprocess.Popen[bytes] | None:
    try:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("there is no interpreter to run")
        command = [sys.executable, "-c", _HELPER, *map(str, sys.path)]
        # In a session of its own, so that Ctrl-C does not end it while the trainer winds down.
        return subprocess.Popen(
            command, stdin=pipe, stdout=subprocess.DEVNULL, start_new_session=True
        )
    except OSError as error:
        _io.log.warning("the lease will lapse if the GIL is held for its ttl: %s", error)
        return None


def main() -> None:
    rpc, lease, trainer = pickle.load(sys.stdin.buffer)

    async def run() -> None:
        asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 0)
        # A child that C code forked from the trainer may keep the pipe open.
        await beat(rpc, lease, lambda: os.getppid() == trainer)

    asyncio.run(run())
