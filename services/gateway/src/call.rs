//! What every public call gets: a limit on its waiting, and a reason on its error.

use std::{convert::Infallible, time::Duration};

use coppice_proto::Reason;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use tokio::time::Instant;
use tonic::{Code, Extensions, Status, body::Body, service::Routes};
use tower::ServiceExt;

use crate::limits::MAX_WAIT;

/// Of a call's deadline, this much is left for saying that there was no room.
const MARGIN: Duration = Duration::from_secs(1);
const MARGIN_SHARE: u32 = 5;

/// When a call stops waiting for room.
#[derive(Clone, Copy)]
pub struct WaitLimit(pub Instant);

impl WaitLimit {
    pub fn of(call: &Extensions) -> Self {
        call.get().copied().unwrap_or_else(|| Self::after(MAX_WAIT))
    }

    pub fn after(wait: Duration) -> Self {
        Self(Instant::now() + wait)
    }
}

pub async fn serve(
    routes: Routes,
    mut request: Request<Body>,
    max_wait: Duration,
) -> Result<Response<Body>, Infallible> {
    let allowed = timeout(request.headers()).map(|it| it - MARGIN.min(it / MARGIN_SHARE));
    request.extensions_mut().insert(WaitLimit::after(allowed.unwrap_or(max_wait).min(max_wait)));
    let mut response = routes.oneshot(request).await?;
    add_reason(response.headers_mut());
    if http_body::Body::is_end_stream(response.body()) {
        return Ok(response);
    }
    Ok(response.map(|body| {
        Body::new(body.map_frame(|mut frame| {
            frame.trailers_mut().map(add_reason);
            frame
        }))
    }))
}

fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

/// For the errors that gRPC's own machinery makes, such as of a message that is too large.
fn add_reason(headers: &mut HeaderMap) {
    let code = headers.get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()));
    let reason = match code {
        None | Some(Code::Ok) => return,
        Some(Code::InvalidArgument | Code::OutOfRange | Code::Unimplemented) => {
            Reason::InvalidArgument
        }
        Some(_) => Reason::Internal,
    };
    for (name, value) in &reason.error("").metadata().clone().into_headers() {
        headers.entry(name).or_insert_with(|| value.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_read_in_its_unit_and_nonsense_is_ignored() {
        let read = |text: &str| {
            timeout(&HeaderMap::from_iter([("grpc-timeout".parse().ok()?, text.parse().ok()?)]))
        };
        assert_eq!(read("1500m"), Some(Duration::from_millis(1500)));
        assert_eq!(read("99999999H"), Some(Duration::from_secs(99_999_999 * 3600)));
        for nonsense in ["", "S", "5", "-1S", "1.5S", "99999999999999999999H"] {
            assert_eq!(read(nonsense), None, "{nonsense}");
        }
    }

    #[test]
    fn an_error_keeps_its_reason_and_one_without_gets_one() {
        for (error, expected) in [
            (Reason::NoCapacity.error(""), Reason::NoCapacity),
            (Status::out_of_range(""), Reason::InvalidArgument),
            (Status::unknown(""), Reason::Internal),
        ] {
            let mut response = error.into_http::<()>();
            add_reason(response.headers_mut());
            let sent = Status::from_header_map(response.headers()).unwrap();
            assert_eq!(Reason::of(&sent), Some(expected));
        }
    }
}
