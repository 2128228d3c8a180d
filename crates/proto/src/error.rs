//! Every error is a `Status` that names its reason and says whether a retry is safe.

use std::fmt::Display;

use tonic::{Code, Status, metadata::MetadataValue};

use crate::v1::{Failure, Reason};

const REASON_TRAILER: &str = "coppice-reason";
const RETRYABLE_TRAILER: &str = "coppice-retryable";
const PREFIX: &str = "REASON_";
/// A message travels in a header, and a peer answers an oversized one by dropping the connection.
const MAX_MESSAGE_BYTES: usize = 4096;

impl Reason {
    pub fn error(self, message: impl Into<String>) -> Status {
        let mut status = Status::new(self.code(), abridged(message.into()));
        let retryable = if self.is_retryable() { "true" } else { "false" };
        status.metadata_mut().insert(REASON_TRAILER, MetadataValue::from_static(self.name()));
        status.metadata_mut().insert(RETRYABLE_TRAILER, MetadataValue::from_static(retryable));
        status
    }

    /// `None` for an error that no Coppice handler made, such as a broken connection.
    pub fn of(status: &Status) -> Option<Self> {
        Self::from_name(status.metadata().get(REASON_TRAILER)?.to_str().ok()?)
    }

    pub fn name(self) -> &'static str {
        &self.as_str_name()[PREFIX.len()..]
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::from_str_name(&format!("{PREFIX}{name}"))
    }

    pub fn is_retryable(self) -> bool {
        matches!(self, Self::NoCapacity | Self::Unavailable | Self::RegistryUnavailable)
    }

    fn code(self) -> Code {
        match self {
            Self::InvalidArgument | Self::ImpossibleSize | Self::ImageInvalid => {
                Code::InvalidArgument
            }
            Self::Unauthenticated => Code::Unauthenticated,
            Self::Forbidden | Self::RegistryDenied => Code::PermissionDenied,
            Self::SandboxNotFound
            | Self::SnapshotNotFound
            | Self::ImageNotFound
            | Self::KeyNotFound
            | Self::LeaseNotFound
            | Self::NodeNotFound
            | Self::CommandNotFound
            | Self::UserNotFound
            | Self::FileNotFound => Code::NotFound,
            Self::SandboxPaused
            | Self::SandboxEnded
            | Self::GuestRefused
            | Self::PortClosed
            | Self::TemplateNotReady
            | Self::BuildFailed
            | Self::LeaseTaken
            | Self::OverQuota
            | Self::NoCompatibleNode => Code::FailedPrecondition,
            Self::FileExists | Self::IdempotencyConflict | Self::BuildInProgress => {
                Code::AlreadyExists
            }
            Self::GuestFull | Self::NoCapacity => Code::ResourceExhausted,
            Self::GuestUnresponsive | Self::NodeUnreachable => Code::Aborted,
            Self::Unavailable | Self::RegistryUnavailable => Code::Unavailable,
            Self::DataLost => Code::DataLoss,
            Self::Internal | Self::Unspecified => Code::Internal,
        }
    }
}

/// Keeps both ends, since a cause often comes last.
fn abridged(mut message: String) -> String {
    if message.len() > MAX_MESSAGE_BYTES {
        let boundary = |from| (from..).find(|&at| message.is_char_boundary(at)).unwrap_or(from);
        let kept = MAX_MESSAGE_BYTES / 2 - 8;
        let middle = boundary(kept)..boundary(message.len() - kept);
        message.replace_range(middle, " ... ");
    }
    message
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let reason = Reason::of(&status).unwrap_or(Reason::Internal);
        Self {
            reason: reason.name().into(),
            message: status.message().into(),
            retryable: reason.is_retryable(),
        }
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        Reason::from_name(&failure.reason).unwrap_or(Reason::Internal).error(failure.message)
    }
}

/// Reports one of Coppice's own failures, with what it was doing.
pub trait OrInternal<T> {
    fn or_internal(self, doing: &str) -> tonic::Result<T>;
}

impl<T, E: Display> OrInternal<T> for Result<T, E> {
    fn or_internal(self, doing: &str) -> tonic::Result<T> {
        self.map_err(|error| Reason::Internal.error(format!("{doing}: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_keeps_its_ends_and_fits_in_a_header() {
        let error = Reason::Internal.error(format!("doing {}: the cause", "€".repeat(1 << 20)));
        let message = error.message();
        assert!(message.starts_with("doing €") && message.ends_with("€: the cause"));
        assert!(message.len() <= MAX_MESSAGE_BYTES);
    }
}
