//! E2B's JSON errors. SDKs choose an exception by status and, for 502, by words of the message.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use coppice_proto::Reason;
use http::StatusCode;
use serde_json::{Value, json};
use tonic::Status;

pub type Result<T, E = HttpError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct HttpError {
    pub status: StatusCode,
    pub message: String,
    detail: Option<(&'static str, String)>,
    retryable: bool,
}

impl HttpError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), detail: None, retryable: false }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unsupported(option: &str) -> Self {
        Self::invalid(format!("Coppice does not support `{option}`"))
    }

    pub fn unauthorized(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    /// The sandbox is unknown, ended or paused. This alone makes `is_running` false.
    pub fn not_running() -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "The sandbox was not found")
    }

    pub fn with(self, key: &'static str, value: &str) -> Self {
        Self { detail: Some((key, value.into())), ..self }
    }

    /// A native error as envd or the proxy reports it. `From` gives the control plane's form.
    pub fn from_guest(error: Status) -> Self {
        let status = match Reason::of(&error) {
            _ if is_not_running(&error) => return Self::not_running(),
            Some(Reason::PortClosed) => {
                let message = "The sandbox is running but port is not open";
                return Self::new(StatusCode::BAD_GATEWAY, message);
            }
            Some(Reason::UserNotFound) => StatusCode::UNAUTHORIZED,
            Some(Reason::GuestFull) => StatusCode::INSUFFICIENT_STORAGE,
            Some(Reason::GuestUnresponsive) => StatusCode::SERVICE_UNAVAILABLE,
            _ => return error.into(),
        };
        Self::new(status, error.message())
    }

    pub fn body(&self) -> Value {
        let mut body = json!({ "code": self.status.as_u16(), "message": self.message });
        if let Some((key, value)) = &self.detail {
            body[key] = json!(value);
        }
        body
    }
}

pub fn is_not_running(error: &Status) -> bool {
    use Reason::*;
    matches!(Reason::of(error), Some(SandboxNotFound | SandboxPaused | SandboxEnded))
}

impl From<Status> for HttpError {
    fn from(error: Status) -> Self {
        use Reason::*;
        let reason = Reason::of(&error).unwrap_or(Internal);
        let status = match reason {
            InvalidArgument | ImpossibleSize | UserNotFound | GuestRefused | ImageNotFound
            | RegistryDenied | RegistryUnavailable | ImageInvalid | TemplateNotReady
            | BuildFailed => StatusCode::BAD_REQUEST,
            Unauthenticated => StatusCode::UNAUTHORIZED,
            Forbidden | OverQuota => StatusCode::FORBIDDEN,
            SandboxNotFound | SandboxPaused | SandboxEnded | SnapshotNotFound | KeyNotFound
            | CommandNotFound | FileNotFound | LeaseNotFound | NodeNotFound => {
                StatusCode::NOT_FOUND
            }
            FileExists | IdempotencyConflict | GuestUnresponsive | BuildInProgress | LeaseTaken => {
                StatusCode::CONFLICT
            }
            NoCapacity => StatusCode::TOO_MANY_REQUESTS,
            NoCompatibleNode | Unavailable | NodeUnreachable => StatusCode::SERVICE_UNAVAILABLE,
            GuestFull | PortClosed | DataLost | Internal | Unspecified => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        let code = match reason {
            IdempotencyConflict => Some("idempotency_request_mismatch"),
            GuestUnresponsive => Some("sandbox_snapshot_guest_agent_unresponsive"),
            NoCapacity => Some("sandbox_capacity_unavailable"),
            NoCompatibleNode => Some("sandbox_no_compatible_node"),
            _ => None,
        };
        // Harbor waits for room when it reads these words, and otherwise gives up.
        let full = "the maximum number of concurrent sandboxes or builds is reached: ";
        Self {
            status,
            message: [if reason == NoCapacity { full } else { "" }, error.message()].concat(),
            detail: code.map(|code| ("error_code", code.into())),
            retryable: reason.is_retryable(),
        }
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        // Unless told otherwise, SDKs repeat any call that met a 502, 503 or 504, create included.
        let retry = [("should-retry", if self.retryable { "true" } else { "false" })];
        (self.status, retry, Json(self.body())).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_server_says_what_makes_harbor_wait() {
        let error = HttpError::from(Reason::NoCapacity.error("the node is out of memory"));
        assert_eq!(error.status, StatusCode::TOO_MANY_REQUESTS);
        assert!(error.message.contains("maximum number of concurrent"), "{}", error.message);
    }

    #[test]
    fn only_a_call_that_had_no_effect_invites_a_retry() {
        for (reason, retry) in [(Reason::Unavailable, "true"), (Reason::NoCompatibleNode, "false")]
        {
            let response = HttpError::from(reason.error("")).into_response();
            assert_eq!(response.status(), StatusCode::SERVICE_UNAVAILABLE);
            assert_eq!(response.headers()["should-retry"], retry);
        }
    }
}
