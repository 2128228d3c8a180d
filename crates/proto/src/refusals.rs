//! Errors about a sandbox or snapshot that several services give.

use tonic::Status;

use crate::{Reason, internal::Platform, v1::EndCause};

/// A caller's text is cut short, since a status travels in a header.
pub fn sandbox_not_found(id: &str) -> Status {
    Reason::SandboxNotFound.error(format!("sandbox {id:.128} was not found"))
}

pub fn snapshot_not_found(name: &str) -> Status {
    Reason::SnapshotNotFound.error(format!("no snapshot or template is called {name:.128}"))
}

/// Also for a build that is not ready. Harbor waits for the build when it reads `does not exist`.
pub fn tag_not_found(name: &str, tag: &str) -> Status {
    Reason::SnapshotNotFound
        .error(format!("tag {tag:.128} does not exist for template {name:.128}"))
}

pub fn sandbox_paused(id: &str) -> Status {
    Reason::SandboxPaused.error(format!("sandbox {id} is paused; resume it first"))
}

pub fn sandbox_ended(id: &str, cause: EndCause) -> Status {
    let why = match cause {
        EndCause::Deleted => return sandbox_not_found(id),
        EndCause::TimedOut => "it timed out",
        EndCause::GuestStopped => "its kernel panicked, rebooted or powered off",
        EndCause::Lost | EndCause::Unspecified => "its hypervisor or its node died",
    };
    Reason::SandboxEnded.error(format!("sandbox {id} has ended: {why}"))
}

pub fn lease_not_found(id: &str) -> Status {
    Reason::LeaseNotFound.error(format!("lease {id:.128} has ended, or never existed"))
}

pub fn node_unreachable(id: &str) -> Status {
    Reason::NodeUnreachable.error(format!("node {id} is out of reach"))
}

pub fn idempotency_conflict() -> Status {
    Reason::IdempotencyConflict.error("the idempotency key was used with other arguments")
}

pub fn cannot_load(origin: &Platform) -> Status {
    Reason::NoCompatibleNode.error(format!(
        "its memory needs {} {} and the CPU that it was captured on, and no node has those",
        origin.hypervisor, origin.hypervisor_version
    ))
}
