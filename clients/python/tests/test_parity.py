"""One story, told to both APIs."""

import asyncio
import inspect
import os

import pytest
from coppice.v1 import commands_pb2, errors_pb2, events_pb2, files_pb2, sandboxes_pb2

import coppice
from coppice import v1


async def done(value):
    return await value if inspect.isawaitable(value) else value


@pytest.mark.parametrize("kind", [coppice.Client, coppice.AsyncClient])
def test_both_apis_do_the_same(server, kind, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    (source / "bin").mkdir(parents=True)
    (source / "bin/run").write_text("#!/bin/sh\necho $GREETING\n")
    (source / "bin/run").chmod(0o755)
    (source / "link").symlink_to("bin/run")
    (source / "escape").symlink_to("/etc/passwd")
    (source / "größe").write_bytes(large := os.urandom(1_500_000))

    async def story():
        lease = await done(server.client(kind=kind).lease().acquire())
        sandbox = await done(lease.create(env={"GREETING": "hello"}, labels={"a": "b"}))
        files = sandbox.files
        assert (sandbox.info.labels, sandbox.info.lease_id) == ({"a": "b"}, lease.info.id)

        await done(files.upload(source, "project"))
        assert (await done(sandbox.exec(["./link"], cwd="project"))).stdout.text == "hello\n"
        assert await done(files.download("project", copy)) == ["escape"]
        assert (copy / "größe").read_bytes() == large
        assert (os.readlink(copy / "link"), os.access(copy / "link", os.X_OK)) == ("bin/run", True)
        with pytest.raises(coppice.TooLarge):
            await done(files.read("project/größe", max_bytes=1000))
        await done(files.write_archive("again", await done(files.read_archive("project/bin"))))
        (entry,) = await done(files.entries("again"))
        assert (entry.path, entry.mode) == ("/home/user/again/run", 0o755)
        await done(files.remove("again"))
        for _ in range(2):
            await done(files.make_directory("made/deep"))

        command = await done(sandbox.spawn(["cat"], tag="echo"))
        root = await done(sandbox.checkpoint())
        await done(files.write("note", "später", mode=0o600))
        leaf = await done(sandbox.checkpoint())
        assert (leaf.info.parent_id, leaf.info.node_local) == (root.id, True)
        await done(command.kill())
        await done(sandbox.rollback(root))
        assert not await done(files.exists("note"))

        (child,) = await done((await done(leaf.fork(1))).all())
        assert await done(child.files.read("note")) == "später".encode()
        inherited = child.attach(command.id)
        await done(inherited.write("still here"))
        await done(inherited.close_stdin())
        assert (await done(inherited.wait())).stdout.text == "still here"

        await done(child.pause())
        with pytest.raises(coppice.SandboxPaused) as paused:
            await done(child.exec("true"))
        assert paused.value.started is False
        await done(child.resume())
        await done(child.set_network(coppice.Network(deny=["0.0.0.0/0"])))
        await done(child.set_timeout(7200))
        assert (child.info.deadline - child.info.created_at).total_seconds() > 7000
        assert len(await done(lease.sandboxes())) == 2
        await done(lease.release())

    asyncio.run(story())


def test_a_read_that_times_out_loses_no_output(server, sandbox):
    async def run():
        remote = await server.client(kind=coppice.AsyncClient).sandbox(sandbox.id)
        command = await remote.spawn("for n in {1..20}; do echo $n; read -t 0.03; done")
        output, timeouts = b"", 0
        while True:
            reading = asyncio.ensure_future(anext(command))
            await asyncio.wait([reading], timeout=0.002 * (timeouts % 100))
            if reading.cancel():
                timeouts += 1
                await asyncio.wait([reading])
            elif reading.exception():
                return output, timeouts
            else:
                output += reading.result().data

    output, timeouts = asyncio.run(run())
    assert list(map(int, output.split())) == list(range(1, 21))
    assert timeouts > 0


def test_every_async_method_has_a_blocking_twin_and_a_line_in_the_reference(request):
    reference = (request.config.rootpath / "../../docs/python.md").read_text()

    def public(kind):
        return {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}

    for name in (name for name in coppice.__all__ if name.startswith("Async")):
        awaiting, blocking = public(getattr(coppice, name)), public(getattr(coppice, name[5:]))
        assert awaiting.keys() == blocking.keys()
        for member, method in awaiting.items():
            assert f"`{member}" in reference
            if callable(method):
                shapes = [
                    [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
                    for f in (method, blocking[member])
                ]
                assert shapes[0] == shapes[1]
                assert not inspect.iscoroutinefunction(blocking[member])


def test_enums_and_reasons_match_the_protocol():
    for ours, theirs, prefix in [
        (coppice.Outcome, commands_pb2.Outcome, "OUTCOME_"),
        (coppice.State, sandboxes_pb2.SandboxState, "SANDBOX_STATE_"),
        (coppice.EndCause, sandboxes_pb2.EndCause, "END_CAUSE_"),
        (coppice.Priority, sandboxes_pb2.Priority, "PRIORITY_"),
        (coppice.EventKind, events_pb2.EventKind, "EVENT_KIND_"),
        (coppice.FileKind, files_pb2.FileKind, "FILE_KIND_"),
    ]:
        names = {prefix + each.name.replace("UNKNOWN", "UNSPECIFIED"): each.value for each in ours}
        assert names == dict(theirs.items())
    assert coppice.Outcome(99) is coppice.Outcome.UNKNOWN
    assert {f"REASON_{name}" for name in coppice.errors._CLASSES} < set(errors_pb2.Reason.keys())
    assert v1.Sandboxes.Create.path == "/coppice.v1.Sandboxes/Create"
