"""Between the plain values and the messages."""

import math
import uuid
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from coppice import types, v1

#: Marks the sandboxes of one call, so that they can be found if its replies never arrive.
LAUNCH_LABEL = "coppice.launch"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def key() -> str:
    return uuid.uuid4().hex


def duration(seconds: float | None) -> Duration | None:
    if seconds is None:
        return None
    if not (math.isfinite(seconds) and seconds >= 0):
        raise ValueError(f"{seconds} is not a number of seconds")
    whole, nanos = divmod(round(seconds * 1e9), 10**9)
    return Duration(seconds=whole, nanos=nanos)


def seconds(duration: Duration) -> float:
    return duration.seconds + duration.nanos / 1e9


def moment(stamp: Timestamp) -> datetime:
    # A guest chooses its files' times, and may choose one that `datetime` cannot hold.
    seconds = min(max(stamp.seconds, -(2**35)), 2**37)
    return _EPOCH + timedelta(seconds=seconds, microseconds=stamp.nanos // 1000)


def strings(name: str, values: Sequence[str]) -> Sequence[str]:
    if isinstance(values, str):
        raise TypeError(f"{name} takes a list of strings, not one string")
    return values


def number(member: types.Priority | types.State) -> Any:
    """protoc's stubs do not admit that an enum field takes its number."""
    return member.value


def queueing(priority: types.Priority, max_wait: float | None) -> v1.Queueing:
    return v1.Queueing(priority=number(priority), max_wait=duration(max_wait))


def network(policy: types.Network) -> v1.Network:
    allow, deny = strings("allow", policy.allow), strings("deny", policy.deny)
    return v1.Network(allow_out=allow, deny_out=deny)


def image(source: str | types.Image) -> v1.Image:
    return v1.Image(**vars(types.Image(source) if isinstance(source, str) else source))


def resources(size: types.Resources | None) -> v1.Resources | None:
    return v1.Resources(**vars(size)) if size else None


def require_known(options: Mapping[str, object], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def sandbox_options(lease_id: str, options: types.SandboxOptions) -> v1.SandboxOptions:
    require_known(options, types.SandboxOptions.__optional_keys__)
    lifecycle = v1.Lifecycle(
        idle_pause=duration(options.get("idle_pause")),
        pause_on_timeout=options.get("pause_on_timeout", False),
        auto_resume=options.get("auto_resume", False),
        paused_retention=duration(options.get("paused_retention")),
    )
    return v1.SandboxOptions(
        lease_id=lease_id,
        timeout=duration(options.get("timeout")),
        labels=options.get("labels"),
        env=options.get("env"),
        network=network(options["network"]) if "network" in options else None,
        queueing=queueing(options.get("priority", types.Priority.NORMAL), options.get("max_wait")),
        # Left unset, a fork inherits it.
        lifecycle=lifecycle if options.keys() & lifecycle.DESCRIPTOR.fields_by_name else None,
    )


def _labels(labels: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in labels.items() if name != LAUNCH_LABEL}


def _size(size: v1.Resources) -> types.Resources:
    return types.Resources(size.cpus, size.memory_mib, size.disk_mib)


def sandbox_info(sandbox: v1.Sandbox) -> types.SandboxInfo:
    return types.SandboxInfo(
        id=sandbox.id,
        state=types.State(sandbox.state),
        end_cause=types.EndCause(sandbox.end_cause) if sandbox.end_cause else None,
        asleep=sandbox.asleep,
        template=sandbox.template,
        parent_id=sandbox.parent_id,
        snapshot_id=sandbox.snapshot_id,
        lease_id=sandbox.lease_id,
        node_id=sandbox.node_id,
        resources=_size(sandbox.resources),
        labels=_labels(sandbox.labels),
        created_at=moment(sandbox.created_at),
        deadline=moment(sandbox.deadline) if sandbox.HasField("deadline") else None,
        queued=seconds(sandbox.queued),
    )


def snapshot_info(snapshot: v1.Snapshot) -> types.SnapshotInfo:
    return types.SnapshotInfo(
        id=snapshot.id,
        name=snapshot.name,
        sandbox_id=snapshot.sandbox_id,
        parent_id=snapshot.parent_id,
        lease_id=snapshot.lease_id,
        node_local=snapshot.node_local,
        disk_only=snapshot.disk_only,
        resources=_size(snapshot.resources),
        labels=_labels(snapshot.labels),
        added_memory_bytes=snapshot.added_memory_bytes,
        added_disk_bytes=snapshot.added_disk_bytes,
        created_at=moment(snapshot.created_at),
    )


def lease_info(lease: v1.Lease) -> types.LeaseInfo:
    ttl, grace = seconds(lease.ttl), seconds(lease.grace)
    return types.LeaseInfo(lease.id, lease.name, lease.generation, ttl, grace, lease.in_grace)


def file_info(file: v1.FileInfo) -> types.FileInfo:
    return types.FileInfo(
        path=file.path,
        kind=types.FileKind(file.kind),
        size=file.size,
        mode=file.mode,
        owner=file.owner,
        group=file.group,
        modified_at=moment(file.modified_at),
        link_target=file.link_target,
    )


def event(message: v1.Event) -> types.Event:
    return types.Event(
        kind=types.EventKind(message.kind),
        sandbox_id=message.sandbox_id,
        epoch=message.epoch,
        sequence=message.sequence,
        at=moment(message.at),
        node_id=message.node_id,
        labels=_labels(message.labels),
        snapshot_id=message.snapshot_id,
        parent_id=message.parent_id,
        end_cause=types.EndCause(message.end_cause) if message.end_cause else None,
        missed=message.missed,
    )
