use std::time::Duration;

use coppice_proto::{
    Reason, ids, time,
    v1::{AcquireLeaseRequest, Lease},
};
use tonic::Result;

const DEFAULT_TTL: Duration = Duration::from_secs(30);
const DEFAULT_NAMED_GRACE: Duration = Duration::from_secs(300);
const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(86_400);
const MAX_NAME_BYTES: usize = 128;

/// A first-generation lease on the terms asked for, if those are allowed.
pub fn new_lease(request: AcquireLeaseRequest) -> Result<Lease> {
    let AcquireLeaseRequest { name, ttl, grace } = request;
    let is_allowed = |(at, byte): (usize, u8)| {
        matches!(byte, b'a'..=b'z' | b'0'..=b'9') || at > 0 && b"._-".contains(&byte)
    };
    if name.len() > MAX_NAME_BYTES || !name.bytes().enumerate().all(is_allowed) {
        return Err(Reason::InvalidArgument.error(format!(
            "a lease's name matches [a-z0-9][a-z0-9._-]* and has at most {MAX_NAME_BYTES} characters"
        )));
    }
    let within = |span: Option<time::Span>, default, least, complaint: &str| {
        let asked = span.map_or(Some(default), |span| span.try_into().ok());
        let allowed = asked.filter(|asked: &Duration| (least..=DAY).contains(asked));
        allowed.map(time::span).ok_or_else(|| Reason::InvalidArgument.error(complaint))
    };
    let default_grace = if name.is_empty() { Duration::ZERO } else { DEFAULT_NAMED_GRACE };
    Ok(Lease {
        id: format!("lease-{}", ids::random()),
        name,
        generation: 1,
        ttl: Some(within(ttl, DEFAULT_TTL, SECOND, "a lease's ttl is a second to a day")?),
        grace: Some(within(
            grace,
            default_grace,
            Duration::ZERO,
            "a lease's grace is up to a day",
        )?),
        created_at: Some(time::now()),
        in_grace: false,
    })
}
