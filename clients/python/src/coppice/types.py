"""The plain values that calls take and return. Durations are seconds."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, Self, TypedDict


class _Open(enum.Enum):
    """Numbered as in `coppice.v1`. A value from a newer server is `UNKNOWN`."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        return cls["UNKNOWN"]


class Outcome(_Open):
    UNKNOWN = 0
    EXITED = 1
    SIGNALLED = 2
    TIMED_OUT = 3
    OUT_OF_MEMORY = 4
    GUEST_STOPPED = 5


class State(_Open):
    UNKNOWN = 0
    RUNNING = 1
    PAUSED = 2
    ENDED = 3


class EndCause(_Open):
    UNKNOWN = 0
    DELETED = 1
    TIMED_OUT = 2
    GUEST_STOPPED = 3
    LOST = 4


class EventKind(_Open):
    UNKNOWN = 0
    CREATED = 1
    PAUSED = 2
    RESUMED = 3
    SNAPSHOT_TAKEN = 4
    ROLLED_BACK = 5
    ENDED = 6
    GAP = 7


class FileKind(_Open):
    UNKNOWN = 0
    FILE = 1
    DIRECTORY = 2
    OTHER = 3


class Priority(enum.Enum):
    NORMAL = 0
    LOW = 1
    HIGH = 2


@dataclass(frozen=True)
class Resources:
    """In a request, zero means the template's value."""

    cpus: int = 0
    memory_mib: int = 0
    disk_mib: int = 0


@dataclass(frozen=True)
class Image:
    reference: str
    username: str = ""
    password: str = field(default="", repr=False)


@dataclass(frozen=True)
class Network:
    """Addresses, CIDR blocks and domains. `allow` beats `deny`, and `0.0.0.0/0` is everything."""

    allow: Sequence[str] = ()
    deny: Sequence[str] = ()


@dataclass(frozen=True)
class Cap:
    """Of stdout and of stderr, keep only this many first and last bytes: at most 4 MiB each."""

    head: int
    tail: int


class SandboxOptions(TypedDict, total=False):
    timeout: float
    labels: Mapping[str, str]
    env: Mapping[str, str]
    network: Network
    priority: Priority
    max_wait: float | None
    idle_pause: float | None
    pause_on_timeout: bool
    auto_resume: bool
    paused_retention: float | None


class CommandOptions(TypedDict, total=False):
    timeout: float | None
    cwd: str
    env: Mapping[str, str]
    user: str
    cap: Cap | None
    tag: str


@dataclass(frozen=True)
class Output:
    """What a command wrote to one stream."""

    data: bytes = b""
    #: For each run of missing bytes: its place in `data`, and its length.
    gaps: tuple[tuple[int, int], ...] = ()

    @property
    def omitted(self) -> int:
        return sum(length for _, length in self.gaps)

    @property
    def text(self) -> str:
        """`data` as UTF-8, with a line in place of each gap. It never fails."""
        parts, start = [], 0
        for place, length in self.gaps:
            parts += [self.data[start:place], b"\n[%d bytes omitted]\n" % length]
            start = place
        return b"".join([*parts, self.data[start:]]).decode(errors="replace")


@dataclass(frozen=True)
class Result:
    """How a command ended."""

    outcome: Outcome
    #: As a shell reports it. -1 if the guest stopped.
    code: int
    signal: int
    stdout: Output
    stderr: Output
    run_time: float
    queued: float
    peak_memory_bytes: int

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.EXITED and self.code == 0


@dataclass(frozen=True)
class Chunk:
    stream: Literal["stdout", "stderr"]
    data: bytes
    #: How many bytes are missing just before it.
    skipped: int


@dataclass(frozen=True)
class CommandInfo:
    id: str
    tag: str
    argv: Sequence[str]
    running: bool


@dataclass(frozen=True)
class SandboxInfo:
    id: str
    state: State
    end_cause: EndCause | None
    asleep: bool
    template: str
    parent_id: str
    snapshot_id: str
    lease_id: str
    node_id: str
    resources: Resources
    labels: Mapping[str, str]
    created_at: datetime
    deadline: datetime | None
    queued: float


@dataclass(frozen=True)
class SnapshotInfo:
    id: str
    name: str
    sandbox_id: str
    parent_id: str
    lease_id: str
    node_local: bool
    disk_only: bool
    resources: Resources
    labels: Mapping[str, str]
    added_memory_bytes: int
    added_disk_bytes: int
    created_at: datetime


@dataclass(frozen=True)
class LeaseInfo:
    id: str
    name: str
    #: Counts its holders, from one.
    generation: int
    ttl: float
    grace: float
    in_grace: bool


@dataclass(frozen=True)
class FileInfo:
    path: str
    kind: FileKind
    size: int
    mode: int
    owner: str
    group: str
    modified_at: datetime
    link_target: str


@dataclass(frozen=True)
class Event:
    kind: EventKind
    sandbox_id: str
    epoch: int
    sequence: int
    at: datetime
    node_id: str
    labels: Mapping[str, str]
    snapshot_id: str
    parent_id: str
    end_cause: EndCause | None
    #: Of a gap: how many events were dropped, if that is known.
    missed: int


@dataclass(frozen=True)
class Capacity:
    nodes: int
    running: int
    #: How many more sandboxes would be admitted now.
    room: int
    #: How many of this tenant's sandboxes wait for room.
    queued: int
