use std::{error::Error as _, iter};

use coppice_proto::Reason;
use etcd_client::Error;
use tonic::{Code, Status};

/// Why a call to etcd gave no result, by what that says of its effect.
#[derive(Clone, Debug)]
pub enum Failure {
    /// It never left this process.
    Unsent(String),
    /// It may have taken effect, or may yet.
    Unanswered(String),
    /// etcd's last word on it.
    Refused(Code, String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::GRpcStatus(status) => status,
            Error::LeaseKeepAliveError(text) => return Self::Refused(Code::NotFound, text),
            Error::InvalidArgs(_) | Error::InvalidUri(_) | Error::TransportError(_) => {
                let cause = error.source().map(|it| format!(": {it}")).unwrap_or_default();
                return Self::Refused(Code::InvalidArgument, format!("{error}{cause}"));
            }
            other => return Self::Unanswered(other.to_string()),
        };
        let causes = || iter::successors(status.source(), |&cause| cause.source());
        let text = causes().last().map_or_else(|| status.message().into(), ToString::to_string);
        match status.code() {
            _ if causes().any(|cause| cause.is::<tonic::ConnectError>()) => Self::Unsent(text),
            _ if status.source().is_some() => Self::Unanswered(text),
            code @ (Code::InvalidArgument
            | Code::NotFound
            | Code::OutOfRange
            | Code::PermissionDenied
            | Code::FailedPrecondition
            | Code::ResourceExhausted) => Self::Refused(code, text),
            _ => Self::Unanswered(text),
        }
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unsent(cause) | Failure::Unanswered(cause) => {
                Reason::Unavailable.error(format!("etcd is out of reach: {cause}"))
            }
            Failure::Refused(code, cause) => {
                // A session has ended, a view is too old, or etcd is full or overloaded.
                let passes =
                    matches!(code, Code::NotFound | Code::OutOfRange | Code::ResourceExhausted);
                let reason = if passes { Reason::Unavailable } else { Reason::Internal };
                reason.error(format!("etcd refused: {cause}"))
            }
        }
    }
}
