//! The Connect protocol with its JSON codec, which is the only one that E2B's clients speak.

use std::{convert::Infallible, time::Duration};

use axum::{
    Json,
    body::Body,
    extract::{FromRequest, FromRequestParts, Request},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coppice_proto::Reason;
use futures::{Stream, StreamExt};
use http::{HeaderMap, StatusCode, header, request::Parts};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::{
    Guest,
    frames::{self, MAX_MESSAGE_BYTES, Messages},
};
use crate::{
    error::{HttpError, is_not_running},
    wire,
};

const UNARY: &str = "application/json";
const STREAMING: &str = "application/connect+json";
const DEFAULT_KEEPALIVE_SECONDS: u32 = 90;

pub type Result<T, E = Error> = std::result::Result<T, E>;
pub type Reply = Result<Json<Value>>;

/// A Connect error code, and its status in a unary call.
#[derive(Clone, Copy, Debug)]
pub struct Code(&'static str, StatusCode);

impl Code {
    pub const INVALID: Self = Self("invalid_argument", StatusCode::BAD_REQUEST);
    pub const REFUSED: Self = Self("failed_precondition", StatusCode::BAD_REQUEST);
    pub const NOT_FOUND: Self = Self("not_found", StatusCode::NOT_FOUND);
    pub const EXHAUSTED: Self = Self("resource_exhausted", StatusCode::TOO_MANY_REQUESTS);
    pub const DEADLINE: Self = Self("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT);
    pub const DATA_LOSS: Self = Self("data_loss", StatusCode::INTERNAL_SERVER_ERROR);
    const EXISTS: Self = Self("already_exists", StatusCode::CONFLICT);
    const UNAUTHENTICATED: Self = Self("unauthenticated", StatusCode::UNAUTHORIZED);
    const UNAVAILABLE: Self = Self("unavailable", StatusCode::SERVICE_UNAVAILABLE);
    const INTERNAL: Self = Self("internal", StatusCode::INTERNAL_SERVER_ERROR);

    pub fn error(self, message: impl Into<String>) -> Error {
        Error::Call(self, message.into())
    }
}

#[derive(Debug)]
pub enum Error {
    Call(Code, String),
    NotRunning { paused: bool },
}

impl Error {
    fn json(&self) -> Value {
        let (Code(code, _), message) = match self {
            Self::Call(code, message) => (*code, message.as_str()),
            Self::NotRunning { paused: true } => (Code::UNAVAILABLE, "The sandbox was paused"),
            Self::NotRunning { paused: false } => {
                (Code::UNAVAILABLE, "The sandbox was killed or reached its end of life")
            }
        };
        json!({ "code": code, "message": message })
    }
}

impl From<Status> for Error {
    fn from(error: Status) -> Self {
        use Reason::*;
        let code = match Reason::of(&error).unwrap_or(Internal) {
            reason if is_not_running(&error) => {
                return Self::NotRunning { paused: reason == SandboxPaused };
            }
            InvalidArgument | GuestRefused => Code::INVALID,
            UserNotFound => Code::UNAUTHENTICATED,
            CommandNotFound | FileNotFound => Code::NOT_FOUND,
            FileExists => Code::EXISTS,
            GuestFull | NoCapacity | OverQuota => Code::EXHAUSTED,
            GuestUnresponsive | Unavailable | NodeUnreachable => Code::UNAVAILABLE,
            DataLost => Code::DATA_LOSS,
            _ => Code::INTERNAL,
        };
        code.error(error.message())
    }
}

/// A request that could not be read.
impl From<HttpError> for Error {
    fn from(error: HttpError) -> Self {
        Code::INVALID.error(error.message)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        match self {
            Self::Call(Code(_, status), _) => (status, Json(self.json())).into_response(),
            Self::NotRunning { .. } => HttpError::not_running().into_response(),
        }
    }
}

/// What a call's headers say.
pub struct Call {
    pub guest: Guest,
    /// Empty for the template's user.
    pub user: String,
    pub timeout: Option<Duration>,
    keepalive: Duration,
}

impl<S: Sync> FromRequestParts<S> for Call {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let guest = parts.extensions.remove().ok_or(Error::NotRunning { paused: false })?;
        let headers = &parts.headers;
        let number = |name| {
            let number = wire::header(headers, name).map(str::parse::<u64>).transpose();
            let number =
                number.map_err(|_| Code::INVALID.error(format!("`{name}` is no number")))?;
            Result::<_>::Ok(number.filter(|number| *number > 0))
        };
        let keepalive = number("keepalive-ping-interval")?.and_then(|it| it.try_into().ok());
        Ok(Self {
            guest,
            user: user(headers)
                .ok_or_else(|| Code::UNAUTHENTICATED.error("`Authorization` names no user"))?,
            // The protocol allows ten digits.
            timeout: number("connect-timeout-ms")?
                .map(|ms| Duration::from_millis(ms.min(9_999_999_999))),
            keepalive: Duration::from_secs(keepalive.unwrap_or(DEFAULT_KEEPALIVE_SECONDS).into()),
        })
    }
}

/// The name in `Authorization: Basic`. Other schemes are meant for someone else.
fn user(headers: &HeaderMap) -> Option<String> {
    let basic =
        wire::header(headers, header::AUTHORIZATION).and_then(|it| it.strip_prefix("Basic "));
    let pair = String::from_utf8(BASE64_STANDARD.decode(basic.unwrap_or_default()).ok()?).ok()?;
    pair.split(':').next().map(Into::into)
}

fn expect(headers: &HeaderMap, media_type: &str) -> Result<(), HttpError> {
    let (given, encoding) =
        (wire::media_type(headers), wire::header(headers, header::CONTENT_ENCODING));
    let refused = match encoding.filter(|encoding| *encoding != "identity") {
        Some(encoding) => encoding,
        None if given == media_type => return Ok(()),
        None => &given,
    };
    let message = format!("Coppice does not support `{refused}`; send uncompressed `{media_type}`");
    Err(HttpError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message))
}

/// The request of a unary call.
pub struct Unary<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Unary<T> {
    type Rejection = Response;

    async fn from_request(request: Request, _: &S) -> Result<Self, Response> {
        expect(request.headers(), UNARY).map_err(IntoResponse::into_response)?;
        let body = wire::read_body(request.into_body(), MAX_MESSAGE_BYTES).await;
        let message = body.and_then(|body| wire::parse_json(&body));
        message.map(Self).map_err(|error| Error::from(error).into_response())
    }
}

impl<S: Sync> FromRequest<S> for Messages {
    type Rejection = HttpError;

    async fn from_request(request: Request, _: &S) -> Result<Self, HttpError> {
        expect(request.headers(), STREAMING)?;
        Ok(Self::new(request.into_body()))
    }
}

/// The request of a server-streaming call.
pub async fn only<T: DeserializeOwned>(mut messages: Messages) -> Result<T> {
    let message =
        messages.next().await?.ok_or_else(|| Code::INVALID.error("the request is empty"))?;
    // Reading to the end is also what lets the server notice a client that hangs up.
    match messages.next::<serde::de::IgnoredAny>().await? {
        None => Ok(message),
        Some(_) => Err(Code::INVALID.error("the request has more than one message")),
    }
}

impl Call {
    /// Answers with `replies`, which are frames, and with `keepalive` while there are none.
    pub async fn stream(
        &self,
        replies: impl Stream<Item = Result<Bytes>> + Send + 'static,
        keepalive: Value,
    ) -> Response {
        let (interval, deadline) =
            (self.keepalive, self.timeout.map(|limit| Instant::now() + limit));
        let mut replies = Box::pin(replies);
        // Until the first reply, a sandbox that is not running can still be reported as a 502.
        let mut next = match replies.next().await {
            Some(Err(error @ Error::NotRunning { .. })) => return error.into_response(),
            first => first,
        };
        let body = async_stream::stream! {
            while let Some(Ok(frame)) = next {
                yield frame;
                let idle = Instant::now() + interval;
                let wake = deadline.map_or(idle, |deadline| deadline.min(idle));
                next = match timeout_at(wake, replies.next()).await {
                    Ok(reply) => reply,
                    Err(_) if wake == idle => Some(Ok(frames::message(&keepalive))),
                    Err(_) => Some(Err(Code::DEADLINE.error("the call's timeout ran out"))),
                };
            }
            let error = next.and_then(Result::err);
            yield frames::end(&error.map_or(json!({}), |error| json!({ "error": error.json() })));
        };
        let body = Body::from_stream(body.map(Ok::<_, Infallible>));
        ([(header::CONTENT_TYPE, STREAMING)], body).into_response()
    }
}
