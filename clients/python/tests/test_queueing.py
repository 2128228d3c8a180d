import asyncio

import pytest
from support import eventually, sh

import coppice


def test_a_full_node_queues_rollouts_admits_graders_and_forgets_the_cancelled(small_server):
    watcher = small_server.client()

    async def queued(count):
        await asyncio.to_thread(eventually, lambda: watcher.capacity().queued == count)

    async def run():
        async with small_server.client(kind=coppice.AsyncClient).lease() as lease:
            group = await lease.create_batch(9)
            seated = [await anext(group) for _ in range(7)]
            await queued(2)
            with pytest.raises(coppice.NoCapacity) as full:
                await lease.create(max_wait=0)
            assert full.value.retryable
            with pytest.raises(coppice.InvalidArgument, match="IMPOSSIBLE_SIZE"):
                await lease.create(resources=coppice.Resources(memory_mib=1 << 30))

            cancelled = asyncio.create_task(lease.create())
            await queued(3)
            cancelled.cancel()
            await queued(2)

            async with await seated[0].clean_grader("base", ["/tmp/answer"]):
                assert len(await lease.sandboxes()) == 8
            await seated[0].delete()
            assert (await anext(group)).info.queued > 0

            await group.close()
            await queued(0)
            await asyncio.to_thread(eventually, lambda: not watcher.sandboxes())

    asyncio.run(run())


def test_an_idle_sandbox_sleeps_and_the_next_call_wakes_it(lease):
    sandbox = lease.create(idle_pause=1)
    boot = sh(sandbox, "cat /proc/sys/kernel/random/boot_id")
    eventually(lambda: sandbox.refresh().asleep)
    woken = sandbox.exec("cat /proc/sys/kernel/random/boot_id")
    assert woken.stdout.text.strip() == boot
    assert woken.queued > 0
