"""Why a call failed. How a command ended is never an exception: see `Result`."""

from coppice.types import EndCause


class CoppiceError(Exception):
    """The base of every exception of this package. The client has done the retries that it could.

    Attributes:
        reason: A stable name from `errors.proto`, or one of the client's own.
        retryable: Whether the same call may safely be made again.
        started: Of a command: whether it started. None if that is unknown, and for other calls.
        command_id: Of a command: what `attach` takes.
    """

    reason = "UNSPECIFIED"
    retryable = False
    started: bool | None = None
    command_id: str | None = None

    def __str__(self) -> str:
        return f"{super().__str__()} ({self.reason})"


class SettingsError(CoppiceError):
    """The URL, key or CA file is missing or malformed."""

    reason = "SETTINGS"


class InvalidArgument(CoppiceError):
    """The request can never succeed as it is."""


class AccessDenied(CoppiceError):
    """The API key, or a registry's credentials, were refused."""


class NotFound(CoppiceError):
    """There is no such sandbox, snapshot, image or command."""


class NoCapacity(CoppiceError):
    """There was no room within `max_wait`, or the queue is full."""


class LeaseLost(CoppiceError):
    """The lease has ended, or another trainer has taken it over."""


class SandboxPaused(CoppiceError):
    """Resume the sandbox first."""


class SandboxEnded(CoppiceError):
    """The sandbox timed out, was lost or stopped. `cause` says which."""

    cause = EndCause.UNKNOWN


class Unavailable(CoppiceError):
    """Part of Coppice or a registry stayed out of reach."""


class Unreachable(Unavailable):
    """No gateway could be reached."""

    reason = "UNREACHABLE"
    retryable = True


class ConnectionLost(Unavailable):
    """The connection broke, and the call may have had an effect."""

    reason = "CONNECTION_LOST"


class GuestUnresponsive(CoppiceError):
    """The guest's agent did not answer. Root in the guest can cause this, and so can Coppice."""


class GuestError(CoppiceError):
    """The state that the guest is in prevents the call. Coppice has not failed."""


class FileNotFound(GuestError):
    """The guest has no such path."""


class GuestStopped(GuestError, SandboxEnded):
    """The guest's kernel panicked, rebooted or powered off."""

    reason = "SANDBOX_ENDED"
    cause = EndCause.GUEST_STOPPED


class TooLarge(GuestError):
    """The guest sent more than `max_bytes`."""

    reason = "TOO_LARGE"


class BadArchive(GuestError):
    """The guest sent a tar that is broken, or that tries to leave its destination."""

    reason = "BAD_ARCHIVE"


_REASONS: dict[type[CoppiceError], str] = {
    InvalidArgument: "INVALID_ARGUMENT IMPOSSIBLE_SIZE OVER_QUOTA IDEMPOTENCY_CONFLICT "
    "IMAGE_INVALID",
    AccessDenied: "UNAUTHENTICATED FORBIDDEN REGISTRY_DENIED",
    NotFound: "SANDBOX_NOT_FOUND SNAPSHOT_NOT_FOUND IMAGE_NOT_FOUND COMMAND_NOT_FOUND",
    NoCapacity: "NO_CAPACITY",
    LeaseLost: "LEASE_NOT_FOUND LEASE_TAKEN",
    SandboxPaused: "SANDBOX_PAUSED",
    SandboxEnded: "SANDBOX_ENDED",
    Unavailable: "UNAVAILABLE NODE_UNREACHABLE REGISTRY_UNAVAILABLE",
    GuestUnresponsive: "GUEST_UNRESPONSIVE",
    GuestError: "GUEST_REFUSED GUEST_FULL FILE_EXISTS USER_NOT_FOUND",
    FileNotFound: "FILE_NOT_FOUND",
}
_CLASSES = {reason: kind for kind, reasons in _REASONS.items() for reason in reasons.split()}


def from_reason(reason: str, message: str, retryable: bool) -> CoppiceError:
    error = _CLASSES.get(reason, CoppiceError)(message)
    error.reason, error.retryable = reason, retryable
    return error
