use std::{error::Error as _, io, iter};

use coppice_proto::{Reason, v1::Failure};
use tonic::{Code, Status};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A command's exit code, signal or timeout is never an error: see [`crate::Output`].
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Coppice answered with an error.
    #[error("{message} ({})", reason.name())]
    Server { reason: Reason, message: String, retryable: bool, started: Started },
    /// No connection could be made, so the call had no effect.
    #[error("cannot reach the server: {0}")]
    Unreachable(String),
    /// The connection broke. The call may have had an effect.
    #[error("lost the connection to the server: {0}")]
    Interrupted(String),
    /// The connection broke after a command had started. [`crate::Sandbox::attach`] finds it again.
    #[error("lost the connection to the server while command {command_id} ran: {cause}")]
    Detached { command_id: String, cause: String },
    /// A download was too large, or tried to write outside its destination.
    #[error("refused the sandbox's archive: {0}")]
    Archive(String),
    /// The exchange did not follow `coppice.v1`.
    #[error("unexpected reply from the server: {0}")]
    Protocol(String),
    /// The URL or the key is missing or malformed.
    #[error("{0}")]
    Settings(String),
    /// The caller's own reader or writer failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Whether the command of a failed call began to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Started {
    Yes,
    No,
    Unknown,
}

impl Error {
    /// `None` unless Coppice answered.
    pub fn reason(&self) -> Option<Reason> {
        match self {
            Self::Server { reason, .. } => Some(*reason),
            _ => None,
        }
    }

    /// Whether the same call may safely be sent again.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Server { retryable: true, .. } | Self::Unreachable(_))
    }

    /// For an error of [`crate::Sandbox::exec`], [`crate::Sandbox::spawn`] or an execution.
    pub fn started(&self) -> Started {
        match self {
            Self::Server { started, .. } => *started,
            Self::Detached { .. } => Started::Yes,
            Self::Unreachable(_) | Self::Settings(_) => Started::No,
            _ => Started::Unknown,
        }
    }

    /// This attempt's error, as that of a call whose earlier attempt may have had an effect.
    pub(crate) fn in_doubt(self) -> Self {
        match self {
            Self::Unreachable(cause) => Self::Interrupted(cause),
            Self::Server { reason, message, started, .. } => {
                let started = if started == Started::Yes { started } else { Started::Unknown };
                Self::Server { reason, message, retryable: false, started }
            }
            other => other,
        }
    }

    pub(crate) fn after_start(self, command_id: &str) -> Self {
        match self {
            Self::Unreachable(cause) | Self::Interrupted(cause) => {
                Self::Detached { command_id: command_id.into(), cause }
            }
            Self::Server { reason, message, .. } => {
                Self::Server { reason, message, retryable: false, started: Started::Yes }
            }
            other => other,
        }
    }

    fn server(reason: &str, message: String, retryable: bool, started: Started) -> Self {
        // A newer server may give a reason that this client has not heard of.
        let reason = Reason::from_name(reason).unwrap_or(Reason::Unspecified);
        Self::Server { reason, message, retryable, started }
    }

    pub(crate) fn missing(what: &str) -> Self {
        Self::Protocol(format!("it has no {what}"))
    }
}

impl From<Failure> for Error {
    fn from(Failure { reason, message, retryable }: Failure) -> Self {
        Self::server(&reason, message, retryable, Started::Unknown)
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let trailer = |name| status.metadata().get(name).and_then(|value| value.to_str().ok());
        let message = status.message().to_owned();
        if let Some(reason) = trailer("coppice-reason") {
            let retryable = trailer("coppice-retryable") == Some("true");
            let started = match trailer("coppice-started") {
                Some("true") => Started::Yes,
                Some("false") => Started::No,
                _ => Started::Unknown,
            };
            return Self::server(reason, message, retryable, started);
        }
        let causes = || iter::successors(status.source(), |&error| error.source());
        match causes().last() {
            Some(root) if causes().any(|cause| cause.is::<tonic::ConnectError>()) => {
                Self::Unreachable(root.to_string())
            }
            Some(root) => Self::Interrupted(root.to_string()),
            // What gRPC makes of a stream cut short, or of a proxy that lost the server.
            None if matches!(
                status.code(),
                Code::Unavailable | Code::Cancelled | Code::Unknown
            ) =>
            {
                Self::Interrupted(message)
            }
            None => Self::Protocol(format!("{:?}: {message}", status.code())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_error_keeps_its_reason_and_retryability() {
        let error = Error::from(Reason::NoCapacity.error("full"));
        assert_eq!((error.reason(), error.is_retryable()), (Some(Reason::NoCapacity), true));
        assert_eq!(error.to_string(), "full (NO_CAPACITY)");
        assert!(!Error::from(Reason::SandboxNotFound.error("gone")).is_retryable());
    }

    #[test]
    fn a_reason_from_a_newer_server_keeps_its_retryability() {
        let failure = Failure { reason: "NEW".into(), message: "later".into(), retryable: true };
        assert!(Error::from(failure).is_retryable());
    }

    #[test]
    fn a_broken_connection_is_not_safe_to_retry() {
        let broken = io::Error::from(io::ErrorKind::ConnectionReset);
        let error = Error::from(Status::from_error(broken.into()));
        assert!(matches!(error, Error::Interrupted(_)) && !error.is_retryable());
    }
}
