import asyncio
import hashlib
import random

import pytest
from proxy import Proxy
from support import eventually, sh

import coppice


def test_200_commands_run_once_with_whole_output_through_a_dropping_proxy(server, sandbox):
    numbers = "".join(f"{n}\n" for n in range(5000)).encode()
    sandbox.files.write("numbers", numbers)

    async def run(url):
        remote = await server.client(url, coppice.AsyncClient).sandbox(sandbox.id)
        turns = asyncio.Semaphore(8)

        async def one(n):
            script = f"echo {n} >> ran; echo {n} >&2; exec cat numbers -"
            async with turns:
                return await remote.exec(["sh", "-c", script], stdin=str(n))

        return await asyncio.gather(*map(one, range(200)))

    with Proxy(server.port, (200, 200_000)) as proxy:
        results = asyncio.run(run(proxy.url))
    assert proxy.drops >= 30
    for n, result in enumerate(results):
        assert result.ok
        assert result.stdout == coppice.Output(numbers + b"%d" % n)
        assert result.stderr.text == f"{n}\n"
    assert sorted(map(int, sandbox.files.read("ran").split())) == list(range(200))


def test_50_creates_make_exactly_50_sandboxes_through_a_dropping_proxy(server, client):
    async def run(url):
        async with server.client(url, coppice.AsyncClient).lease() as lease:
            turns = asyncio.Semaphore(4)

            async def one():
                async with turns:
                    return await lease.create(labels={"test": "fifty"})

            made = await asyncio.gather(*(one() for _ in range(50)))
            listed = client.sandboxes({"test": "fifty"})
            assert sorted(each.id for each in made) == sorted(each.id for each in listed)
            assert len(listed) == 50

    with Proxy(server.port, (200, 3000)) as proxy:
        asyncio.run(run(proxy.url))
    assert proxy.drops >= 15
    assert client.sandboxes({"test": "fifty"}) == []


def test_forks_checkpoints_and_events_come_once_through_a_dropping_proxy(server, lease, sandbox):
    with Proxy(server.port, (200, 1800)) as proxy:
        remote = server.client(proxy.url)
        with remote.events({"test": "once"}) as events:
            parent = remote.sandbox(sandbox.id)
            children = {child.id for child in parent.fork(2, labels={"test": "once"})}
            checkpoints = {parent.checkpoint().id for _ in range(3)}
            assert {each.id for each in lease.sandboxes()} == children | {parent.id}
            assert {each.id for each in lease.snapshots()} == checkpoints
            proxy.lifetimes = (20_000, 20_000)
            seen = [next(events) for _ in children]
            proxy.cut()
            assert server.client().delete_by_label({"test": "once"}) == 2
            seen += [next(events) for _ in children]
    assert proxy.drops >= 2
    kinds = (coppice.EventKind.CREATED, coppice.EventKind.ENDED)
    assert {(e.sandbox_id, e.kind) for e in seen} == {(c, k) for c in children for k in kinds}
    assert seen[0].labels == {"test": "once"}


def test_a_large_input_arrives_once_through_a_dropping_proxy(server, sandbox):
    data = random.Random(1).randbytes(3 << 20)
    with Proxy(server.port, (200_000, 900_000)) as proxy:
        digest = sh(server.client(proxy.url).sandbox(sandbox.id), "md5sum", stdin=data)
    assert digest.split()[0] == hashlib.md5(data).hexdigest()
    assert proxy.drops >= 3


def test_a_command_moves_to_another_gateway_and_errors_say_whether_it_started(server, sandbox):
    with Proxy(server.port) as first, Proxy(server.port) as second:
        remote = server.client(f"{first.url}, {second.url}", retry_for=2).sandbox(sandbox.id)
        command = remote.spawn(["cat"])
        used, spare = (first, second) if first.connections else (second, first)
        used.close()
        command.write("moved\n")
        assert next(command).data == b"moved\n"

        spare.close()
        with pytest.raises(coppice.Unavailable) as cut_off:
            command.wait()
        with pytest.raises(coppice.Unreachable) as refused:
            remote.exec("true")
    assert (cut_off.value.started, cut_off.value.retryable) == (True, False)
    assert (refused.value.started, refused.value.retryable) == (False, True)

    again = sandbox.attach(cut_off.value.command_id)
    again.write("on\n")
    again.close_stdin()
    assert again.wait().stdout.text == "moved\non\n"


def test_what_was_made_for_a_caller_who_never_heard_of_it_is_deleted(server, client, sandbox):
    labels = {"test": "unheard"}

    async def run(proxy):
        remote = server.client(proxy.url, coppice.AsyncClient, retry_for=3)
        parent = await remote.sandbox(sandbox.id)
        proxy.deaf = True
        calls = asyncio.gather(
            remote.create(labels=labels),
            parent.fork(2, labels=labels),
            parent.checkpoint(labels=labels),
            parent.exec("sleep 600"),
        )
        await asyncio.to_thread(eventually, lambda: state() == (3, 1, 1))
        calls.cancel()
        await asyncio.wait([calls])
        calls.exception()

    def state():
        running = sum(command.running for command in sandbox.commands())
        return len(client.sandboxes(labels)), len(client.snapshots(labels)), running

    with Proxy(server.port) as proxy:
        asyncio.run(run(proxy))
        proxy.deaf = False
        proxy.cut()
        eventually(lambda: state() == (0, 0, 0))


def test_3000_calls_at_once_share_a_few_connections(server, sandbox):
    async def run(url):
        remote = server.client(url, coppice.AsyncClient)
        return await asyncio.gather(*(remote.sandbox(sandbox.id) for _ in range(3000)))

    with Proxy(server.port) as proxy:
        assert {each.id for each in asyncio.run(run(proxy.url))} == {sandbox.id}
    assert proxy.connections <= 30


def test_tls_refuses_a_server_that_the_ca_did_not_sign(small_server):
    assert small_server.url.startswith("https://")
    assert small_server.client().capacity().nodes == 1
    with pytest.raises(coppice.Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
        small_server.client(ca_file=None, retry_for=0).capacity()
