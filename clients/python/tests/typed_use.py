"""Checked by mypy and never run. An ignore that is not needed fails the check."""

from typing import assert_type

import coppice


def blocking(client: coppice.Client) -> None:
    with client.lease() as lease, lease.create(idle_pause=5) as sandbox:
        assert_type(lease, coppice.Lease)
        assert_type(sandbox.exec("true", timeout=1), coppice.Result)
        assert_type(sandbox.files.read("a"), bytes)
        assert_type(sandbox.checkpoint().fork(2).all(), list[coppice.Sandbox])
        for chunk in sandbox.spawn(["cat"]):
            assert_type(chunk, coppice.Chunk)
        sandbox.exec("true", time_out=1)  # type: ignore[call-arg]
        sandbox.rollback(sandbox)  # type: ignore[arg-type]


async def awaiting(client: coppice.AsyncClient) -> None:
    async with client.lease() as lease, await lease.create(idle_pause=5) as sandbox:
        assert_type(lease, coppice.AsyncLease)
        assert_type(await sandbox.exec("true", timeout=1), coppice.Result)
        async for child in await sandbox.fork(2):
            assert_type(child, coppice.AsyncSandbox)
        await sandbox.exec("true", time_out=1)  # type: ignore[call-arg]
        sandbox.pause()  # type: ignore[unused-coroutine]
