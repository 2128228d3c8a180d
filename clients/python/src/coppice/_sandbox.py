"""Sandboxes, groups of them, and snapshots."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self, Unpack

from coppice import _command, _convert, _io, _sweep, v1
from coppice._command import AsyncCommand
from coppice._files import AsyncFiles
from coppice._launch import Launch, LaunchRequest
from coppice._rpc import Rpc
from coppice.errors import NotFound
from coppice.types import (
    CommandInfo,
    CommandOptions,
    Network,
    Priority,
    Result,
    SandboxInfo,
    SandboxOptions,
    SnapshotInfo,
)


async def start_group(rpc: Rpc, request: LaunchRequest) -> AsyncGroup:
    launch = Launch(rpc, request)
    await launch.more()
    return AsyncGroup(rpc, launch)


async def start_one(rpc: Rpc, request: LaunchRequest) -> AsyncSandbox:
    return await anext(await start_group(rpc, request))


def snapshot_name(snapshot: AsyncSnapshot | str) -> str:
    return snapshot if isinstance(snapshot, str) else snapshot.id


class AsyncSandbox:
    """A microVM. As a context manager it is deleted at the end of the block."""

    def __init__(self, rpc: Rpc, message: v1.Sandbox, deleted: set[str] | None = None) -> None:
        self._rpc, self._info = rpc, _convert.sandbox_info(message)
        self._deleted = set() if deleted is None else deleted
        self._entered_by = 0

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}>"

    @property
    def id(self) -> str:
        return self._info.id

    @property
    def info(self) -> SandboxInfo:
        """As of the last reply. `refresh` asks again."""
        return self._info

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self._rpc, self.id)

    @_io.public
    async def refresh(self) -> SandboxInfo:
        request = v1.SandboxRef(sandbox_id=self.id)
        return self._note(await self._rpc.call(v1.Sandboxes.Get, request))

    @_io.public
    async def exec(
        self,
        command: str | Sequence[str],
        *,
        stdin: bytes | str = b"",
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs a shell script, or a program with arguments, exactly once. Cancelling kills it."""
        return await _command.run(self._rpc, self.id, command, stdin, options)

    @_io.public
    async def spawn(
        self, command: str | Sequence[str], **options: Unpack[CommandOptions]
    ) -> AsyncCommand:
        """Starts a command with its stdin open, and returns once it has started."""
        return await _command.spawn(self._rpc, self.id, command, options)

    def attach(self, command_id: str) -> AsyncCommand:
        """Follows a running or finished command from its beginning, even one from before a fork."""
        return AsyncCommand(self._rpc, self.id, command_id)

    @_io.public
    async def commands(self) -> list[CommandInfo]:
        reply = await self._rpc.call(v1.Commands.List, v1.ListCommandsRequest(sandbox_id=self.id))
        return [CommandInfo(c.id, c.tag, [*c.argv], not c.HasField("exit")) for c in reply.commands]

    @_io.public
    async def fork(
        self, count: int, *, disk_only: bool = False, **options: Unpack[SandboxOptions]
    ) -> AsyncGroup:
        """Starts 1 to 100 copies of this moment, and returns once the first is ready."""
        request = v1.ForkRequest(
            sandbox_id=self.id, count=count, disk_only=disk_only, options=self._options(options)
        )
        return await start_group(self._rpc, request)

    @_io.public
    async def clean_grader(
        self,
        clean: AsyncSnapshot | str,
        paths: Sequence[str],
        **options: Unpack[SandboxOptions],
    ) -> AsyncSandbox:
        """Starts `clean` with only these absolute paths from this sandbox, at high priority."""
        request = v1.ForkRequest(
            snapshot=snapshot_name(clean),
            count=1,
            graft=v1.Graft(sandbox_id=self.id, paths=_convert.strings("paths", paths)),
            options=self._options({"priority": Priority.HIGH, **options}),
        )
        return await start_one(self._rpc, request)

    @_io.public
    async def disk_grader(self, **options: Unpack[SandboxOptions]) -> AsyncSandbox:
        """Boots a copy of this sandbox's disk, at high priority. It does not resist tampering."""
        options.setdefault("priority", Priority.HIGH)
        return await anext(await self.fork(1, disk_only=True, **options))

    @_io.public
    async def checkpoint(
        self, *, labels: Mapping[str, str] | None = None, disk_only: bool = False
    ) -> AsyncSnapshot:
        """Captures it quickly, on its node alone. The checkpoint ends with the sandbox's lease."""
        request = v1.CreateSnapshotRequest(node_local=True, labels=labels, disk_only=disk_only)
        return await self._capture(request)

    @_io.public
    async def snapshot(
        self, name: str = "", *, labels: Mapping[str, str] | None = None, disk_only: bool = False
    ) -> AsyncSnapshot:
        """Captures it durably, until it is deleted. A name makes it a template."""
        request = v1.CreateSnapshotRequest(name=name, labels=labels, disk_only=disk_only)
        return await self._capture(request)

    @_io.public
    async def rollback(
        self,
        to: AsyncSnapshot | str,
        *,
        priority: Priority = Priority.NORMAL,
        max_wait: float | None = None,
    ) -> None:
        """Puts it in a snapshot's state, processes included. It keeps its id."""
        queueing = _convert.queueing(priority, max_wait)
        request = v1.RollbackRequest(
            sandbox_id=self.id, snapshot=snapshot_name(to), queueing=queueing
        )
        self._note(await self._rpc.call(v1.Sandboxes.Rollback, request))

    @_io.public
    async def pause(self, *, disk_only: bool = False) -> None:
        """Stores it durably, and frees its room."""
        request = v1.PauseRequest(sandbox_id=self.id, disk_only=disk_only)
        self._note((await self._rpc.call(v1.Sandboxes.Pause, request)).sandbox)

    @_io.public
    async def resume(
        self,
        *,
        timeout: float | None = None,
        priority: Priority = Priority.NORMAL,
        max_wait: float | None = None,
    ) -> None:
        request = v1.ResumeRequest(
            sandbox_id=self.id,
            timeout=_convert.duration(timeout),
            queueing=_convert.queueing(priority, max_wait),
        )
        self._note((await self._rpc.call(v1.Sandboxes.Resume, request)).sandbox)

    @_io.public
    async def set_timeout(self, timeout: float) -> None:
        """Moves its deadline to this many seconds from now."""
        request = v1.SetTimeoutRequest(sandbox_id=self.id, timeout=_convert.duration(timeout))
        self._note(await self._rpc.call(v1.Sandboxes.SetTimeout, request))

    @_io.public
    async def set_network(self, network: Network) -> None:
        request = v1.SetNetworkRequest(sandbox_id=self.id, network=_convert.network(network))
        self._note(await self._rpc.call(v1.Sandboxes.SetNetwork, request))

    @_io.public
    async def delete(self) -> None:
        """It is no error if it is gone already."""
        await _io.made(self._delete())

    async def __aenter__(self) -> Self:
        self._entered_by = os.getpid()
        return self

    @_io.public
    async def __aexit__(self, *exception: object) -> None:
        if self._entered_by == os.getpid() and not self._rpc.taken_over:
            await _io.finish(self._delete())

    async def _delete(self) -> None:
        await _sweep.delete(self._rpc, self.id)
        self._deleted.add(self.id)

    def _note(self, message: v1.Sandbox) -> SandboxInfo:
        self._info = _convert.sandbox_info(message)
        return self._info

    def _options(self, options: SandboxOptions) -> v1.SandboxOptions:
        return _convert.sandbox_options(self._rpc.lease_id or self._info.lease_id, options)

    async def _capture(self, request: v1.CreateSnapshotRequest) -> AsyncSnapshot:
        request.sandbox_id, request.idempotency_key = self.id, _convert.key()

        async def capture() -> AsyncSnapshot:
            return AsyncSnapshot(self._rpc, await self._rpc.call(v1.Snapshots.Create, request))

        # A name has moved to the new snapshot by then, and deleting that would lose it.
        return await _io.made(capture(), None if request.name else AsyncSnapshot.delete)


class AsyncGroup:
    """The sandboxes of one fork or batch. Iterating gives each when it is ready.

    As a context manager it stops waiting for the rest, and deletes them all, at the block's end.
    """

    def __init__(self, rpc: Rpc, launch: Launch) -> None:
        self._rpc, self._launch, self._pid = rpc, launch, os.getpid()

    def __aiter__(self) -> Self:
        return self

    @_io.public
    async def __anext__(self) -> AsyncSandbox:
        _io.require_process(self._pid, "a group")
        launch = self._launch
        if not await launch.more():
            raise StopAsyncIteration
        message = launch.ready.popleft()

        async def put_back() -> None:
            launch.ready.appendleft(message)

        _io.if_abandoned(put_back)
        return AsyncSandbox(self._rpc, message, launch.deleted)

    @_io.public
    async def all(self) -> list[AsyncSandbox]:
        """Waits for the rest, which must fit at once. If one fails, the whole group is deleted."""
        _io.require_process(self._pid, "a group")
        _io.if_abandoned(self._launch.close)
        try:
            return [sandbox async for sandbox in self]
        except Exception:
            await self.close()
            raise

    @_io.public
    async def close(self) -> None:
        if self._pid == os.getpid():
            await _io.finish(self._launch.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class AsyncSnapshot:
    """A checkpoint or a durable snapshot.

    As a context manager it is deleted at the end of the block, unless it was promoted in it.
    """

    def __init__(self, rpc: Rpc, message: v1.Snapshot) -> None:
        self._rpc, self._info = rpc, _convert.snapshot_info(message)
        self._entered_by = 0

    def __repr__(self) -> str:
        return f"<AsyncSnapshot {self.id}>"

    @property
    def id(self) -> str:
        return self._info.id

    @property
    def info(self) -> SnapshotInfo:
        return self._info

    @_io.public
    async def fork(self, count: int, **options: Unpack[SandboxOptions]) -> AsyncGroup:
        """Starts 1 to 100 sandboxes from it, and returns once the first is ready."""
        given = _convert.sandbox_options(self._rpc.lease_id or self._info.lease_id, options)
        request = v1.ForkRequest(snapshot=self.id, count=count, options=given)
        return await start_group(self._rpc, request)

    @_io.public
    async def promote(self, name: str = "") -> None:
        """Makes a checkpoint durable, and frees it from its lease. A name makes it a template."""
        request = v1.PromoteRequest(snapshot=self.id, name=name)
        self._info = _convert.snapshot_info(await self._rpc.call(v1.Snapshots.Promote, request))
        self._entered_by = 0

    @_io.public
    async def delete(self) -> None:
        """What was started from it is not affected. It is no error if it is gone already."""
        with suppress(NotFound):
            await self._rpc.call(v1.Snapshots.Delete, v1.SnapshotRef(snapshot=self.id))

    async def __aenter__(self) -> Self:
        self._entered_by = os.getpid()
        return self

    @_io.public
    async def __aexit__(self, *exception: object) -> None:
        if self._entered_by == os.getpid() and not self._rpc.taken_over:
            await _io.finish(self.delete())
