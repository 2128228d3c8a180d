"""Where sandboxes come from: a client, or better one of its leases."""

import dataclasses
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, Self, Unpack

from coppice import _convert, _io, _settings, _sweep, v1
from coppice._events import AsyncEvents
from coppice._heartbeat import Heartbeat
from coppice._rpc import Retries, Rpc
from coppice._sandbox import (
    AsyncGroup,
    AsyncSandbox,
    AsyncSnapshot,
    snapshot_name,
    start_group,
    start_one,
)
from coppice.errors import ConnectionLost, LeaseLost
from coppice.types import Capacity, Image, LeaseInfo, Resources, SandboxOptions


class AsyncScope:
    """What a client and a lease share. A lease owns what it starts, and lists only that."""

    _rpc: Rpc

    def _scoped(self) -> Rpc:
        return self._rpc

    @_io.public
    async def create(
        self,
        template: AsyncSnapshot | str = "",
        *,
        image: Image | str | None = None,
        resources: Resources | None = None,
        **options: Unpack[SandboxOptions],
    ) -> AsyncSandbox:
        """Starts a sandbox from a template, snapshot or image; from `base` without either."""
        return await start_one(self._scoped(), self._create(template, image, resources, options))

    @_io.public
    async def create_batch(
        self,
        count: int,
        template: AsyncSnapshot | str = "",
        *,
        image: Image | str | None = None,
        resources: Resources | None = None,
        **options: Unpack[SandboxOptions],
    ) -> AsyncGroup:
        """Starts 1 to 1,000 sandboxes alike, and returns once the first is ready."""
        create = self._create(template, image, resources, options)
        return await start_group(self._scoped(), v1.CreateBatchRequest(create=create, count=count))

    @_io.public
    async def sandbox(self, sandbox_id: str) -> AsyncSandbox:
        rpc, request = self._scoped(), v1.SandboxRef(sandbox_id=sandbox_id)
        return AsyncSandbox(rpc, await rpc.call(v1.Sandboxes.Get, request))

    @_io.public
    async def sandboxes(self, labels: Mapping[str, str] | None = None) -> list[AsyncSandbox]:
        """The running and paused ones that have all these labels, newest start first."""
        rpc = self._scoped()
        request = v1.ListSandboxesRequest(labels=labels, lease_id=rpc.lease_id)
        return [AsyncSandbox(rpc, each) for each in await _sweep.find(rpc, request)]

    @_io.public
    async def snapshot(self, name: str) -> AsyncSnapshot:
        """By its id or template name."""
        rpc, request = self._scoped(), v1.SnapshotRef(snapshot=name)
        return AsyncSnapshot(rpc, await rpc.call(v1.Snapshots.Get, request))

    @_io.public
    async def snapshots(
        self, labels: Mapping[str, str] | None = None, *, sandbox_id: str = ""
    ) -> list[AsyncSnapshot]:
        """Checkpoints and snapshots, newest first. `info.parent_id` joins them into trees."""
        rpc, found = self._scoped(), []
        request = v1.ListSnapshotsRequest(
            labels=labels, sandbox_id=sandbox_id, lease_id=rpc.lease_id, page_size=1000
        )
        while True:
            page = await rpc.call(v1.Snapshots.List, request)
            found += [AsyncSnapshot(rpc, each) for each in page.snapshots]
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    def _create(
        self,
        template: AsyncSnapshot | str,
        image: Image | str | None,
        resources: Resources | None,
        options: SandboxOptions,
    ) -> v1.CreateRequest:
        return v1.CreateRequest(
            template=snapshot_name(template),
            image=None if image is None else _convert.image(image),
            resources=_convert.resources(resources),
            options=_convert.sandbox_options(self._rpc.lease_id, options),
        )


class AsyncLease(AsyncScope):
    """Owns sandboxes and checkpoints while this process lives.

    As a context manager it is acquired, and at the end of the block all that it owns is deleted.
    """

    def __init__(self, rpc: Rpc, request: v1.AcquireLeaseRequest, keep_on_error: bool) -> None:
        self._rpc, self._request, self._keep_on_error = rpc, request, keep_on_error
        self._info: LeaseInfo | None = None
        self._heartbeat: Heartbeat | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_heartbeat": None}

    def _scoped(self) -> Rpc:
        self._acquired()
        return self._rpc

    def _acquired(self) -> LeaseInfo:
        if self._info is None:
            raise RuntimeError("enter the lease as a context manager, or call acquire(), first")
        return self._info

    @property
    def info(self) -> LeaseInfo:
        return self._acquired()

    @property
    def lost(self) -> bool:
        """Whether a heartbeat found it lapsed or taken over."""
        return self._rpc.lease_lost is not None

    @_io.public
    async def acquire(self) -> Self:
        """Makes the lease, or takes over the one of its name with all that it owns."""
        if self._heartbeat:
            raise RuntimeError("the lease is already held")
        # If nobody comes to hold it, it lapses. Releasing it could destroy what was taken over.
        _io.if_abandoned(self.detach)
        self._info = _convert.lease_info(await self._rpc.call(v1.Leases.Acquire, self._request))
        self._rpc = dataclasses.replace(self._rpc, lease_id=self._info.id, lease_lost=None)
        self._heartbeat = Heartbeat(self._rpc, self._info)
        return self

    @_io.public
    async def detach(self) -> None:
        """Stops the heartbeat. What it owns stays until its ttl and grace have passed."""
        heartbeat, self._heartbeat = self._heartbeat, None
        if heartbeat and heartbeat.pid == os.getpid():
            await heartbeat.stop()

    @_io.public
    async def release(self) -> None:
        """Ends it, and returns once all that it owned is deleted. One taken over is left alone."""
        await _io.made(self._release())

    async def __aenter__(self) -> Self:
        return await self.acquire()

    @_io.public
    async def __aexit__(self, *exception: object) -> None:
        if self._heartbeat and self._heartbeat.pid == os.getpid():
            keep = self._keep_on_error and any(each is not None for each in exception)
            await _io.finish(self.detach() if keep else self._release())

    async def _release(self) -> None:
        await self.detach()
        request = v1.LeaseRef(lease_id=self.info.id, generation=self.info.generation)
        with suppress(LeaseLost):
            await self._rpc.call(v1.Leases.Release, request)


class AsyncClient(AsyncScope):
    """A Coppice server or cluster. It needs no closing, and works from any thread or event loop."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        profile: str | None = None,
        retry_for: float = 60.0,
    ) -> None:
        """What is not given is found as the CLI finds it. `url` may be several, joined by commas.

        A call is repeated through an outage of up to `retry_for` seconds.
        """
        self._rpc = Rpc(_settings.resolve(url, api_key, ca_file, profile), retry_for)

    def __repr__(self) -> str:
        return f"<AsyncClient {','.join(map(str, self._rpc.settings.gateways))}>"

    def lease(
        self,
        name: str = "",
        *,
        ttl: float | None = None,
        grace: float | None = None,
        keep_on_error: bool = False,
    ) -> AsyncLease:
        """A lease to enter or acquire. `ttl` is 30 s, and `grace` five minutes if it has a name.

        With `keep_on_error`, a block that raises only detaches, so that a restart can take over.
        """
        ttl_given, grace_given = _convert.duration(ttl), _convert.duration(grace)
        request = v1.AcquireLeaseRequest(name=name, ttl=ttl_given, grace=grace_given)
        return AsyncLease(self._rpc, request, keep_on_error)

    @_io.public
    async def leases(self) -> list[LeaseInfo]:
        reply = await self._rpc.call(v1.Leases.List, v1.ListLeasesRequest())
        return [_convert.lease_info(each) for each in reply.leases]

    @_io.public
    async def delete_by_label(self, labels: Mapping[str, str]) -> int:
        """Deletes the tenant's sandboxes that have all these labels, and says how many."""
        request = v1.DeleteByLabelRequest(labels=labels)
        return (await self._rpc.call(v1.Sandboxes.DeleteByLabel, request)).deleted

    @_io.public
    async def pull(self, image: Image | str, *, resources: Resources | None = None) -> str:
        """Converts and boots an image ahead of its use. Returns a snapshot id for `create`."""
        size = _convert.resources(resources)
        request = v1.PullRequest(image=_convert.image(image), resources=size, boot=True)

        async def attempt(_: Retries) -> str:
            async with self._rpc.open(v1.Snapshots.Pull, request) as events:
                async for event in events:
                    if event.HasField("snapshot"):
                        return event.snapshot.id
                raise ConnectionLost("the pull ended without a snapshot")

        return await self._rpc.repeat(attempt)

    @_io.public
    async def events(
        self,
        labels: Mapping[str, str] | None = None,
        *,
        sandbox_id: str = "",
        since: datetime | None = None,
    ) -> AsyncEvents:
        """Follows the tenant's sandboxes. No later event is missed, unless a gap says so."""
        request = v1.WatchEventsRequest(labels=labels, sandbox_id=sandbox_id)
        if since:
            request.since.FromNanoseconds(round(since.timestamp() * 1e9))
        events = AsyncEvents(self._rpc, request)
        _io.if_abandoned(events.close)
        await events._begun()
        return events

    @_io.public
    async def capacity(self) -> Capacity:
        reply = await self._rpc.call(v1.Admin.Describe, v1.DescribeRequest())
        running = sum(node.running_sandboxes for node in reply.nodes)
        return Capacity(len(reply.nodes), running, sum(n.room for n in reply.nodes), reply.queued)
