//! Between protobuf's times and the standard library's.

use std::time::{Duration, SystemTime};

pub use prost_types::{Duration as Span, Timestamp};

pub fn now() -> Timestamp {
    SystemTime::now().into()
}

pub fn after(delay: Duration) -> Timestamp {
    (SystemTime::now() + delay).into()
}

/// An unset or unrepresentable time is the epoch.
pub fn system(time: Option<Timestamp>) -> SystemTime {
    time.and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// Zero once `time` has passed.
pub fn until(time: Timestamp) -> Duration {
    system(Some(time)).duration_since(SystemTime::now()).unwrap_or_default()
}

pub fn span(duration: Duration) -> Span {
    duration.try_into().unwrap_or(Span { seconds: i64::MAX, nanos: 0 })
}

/// A negative span is zero.
pub fn duration(span: Span) -> Duration {
    span.try_into().unwrap_or_default()
}
