"""Finds and deletes the sandboxes of calls whose replies never arrived."""

import asyncio
from contextlib import suppress

from coppice import _io, v1
from coppice._convert import LAUNCH_LABEL
from coppice._rpc import Rpc
from coppice.errors import NotFound

# A start that was under way when its caller hung up shows in the records only later. The
# interpreter's exit waits for the first repeat, and not for the others.
SOON, LATER = 1.0, (5.0, 30.0)
# Calls are cancelled by the thousand, and those within this time share one listing.
GATHERING = 0.1

#: By each call's label, the sandboxes that it did deliver.
Calls = dict[str, set[str]]
_gathering: dict[tuple[asyncio.AbstractEventLoop, int], tuple[Calls, asyncio.Task[None]]] = {}


async def delete(rpc: Rpc, sandbox_id: str) -> None:
    with suppress(NotFound):
        await rpc.call(v1.Sandboxes.Delete, v1.SandboxRef(sandbox_id=sandbox_id))


async def find(rpc: Rpc, request: v1.ListSandboxesRequest) -> list[v1.Sandbox]:
    found: list[v1.Sandbox] = []
    request.page_size = 1000
    while True:
        page = await rpc.call(v1.Sandboxes.List, request)
        found += page.sandboxes
        if not page.next_page_token:
            return found
        request.page_token = page.next_page_token


async def sweep(rpc: Rpc, label: str, delivered: set[str]) -> None:
    slot = (asyncio.get_running_loop(), id(rpc))
    if slot not in _gathering:
        calls: Calls = {}

        async def again(*delays: float) -> None:
            for delay in delays:
                await asyncio.sleep(delay)
                await _io.finish(_delete_strays(rpc, calls))

        async def first() -> None:
            await asyncio.sleep(GATHERING)
            del _gathering[slot]
            _io.clean_up(again(SOON))
            _io.spawn(again(*LATER))
            await _delete_strays(rpc, calls)

        _gathering[slot] = (calls, _io.clean_up(first()))
    gathered, swept = _gathering[slot]
    gathered[label] = delivered
    await asyncio.shield(swept)


async def _delete_strays(rpc: Rpc, calls: Calls) -> None:
    if rpc.taken_over:
        return
    labels = {LAUNCH_LABEL: next(iter(calls))} if len(calls) == 1 else {}
    strays = []
    for each in await find(rpc, v1.ListSandboxesRequest(labels=labels, lease_id=rpc.lease_id)):
        delivered = calls.get(each.labels.get(LAUNCH_LABEL, ""))
        # A fork that another client made of a delivered one has inherited the label.
        if delivered is not None and not delivered & {each.id, each.parent_id}:
            strays.append(each.id)
    await asyncio.gather(*(delete(rpc, stray) for stray in strays))
