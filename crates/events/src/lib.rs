//! Sandboxes' lifecycle events. A node appends them to its [`Log`], and a gateway watches a
//! [`Feed`]: on one machine the log itself, and in a cluster the Kafka topic that logs are
//! forwarded to.

mod cursor;
mod format;
mod log;
mod reader;
mod segments;

use std::time::SystemTime;

use coppice_proto::{
    Replies, time,
    v1::{Event, EventKind},
};

pub use crate::{log::Log, reader::Reader};

/// Of an event's meaning.
pub const VERSION: u32 = 1;

/// The events of all tenants.
#[async_trait::async_trait]
pub trait Feed: Send + Sync {
    /// Once this has returned, no event is missed unless a gap says so. With `since`, the stream
    /// begins with the events from then on that are still kept.
    async fn watch(&self, since: Option<SystemTime>) -> tonic::Result<Replies<Event>>;
}

/// What stands in for dropped events. `missed` is zero if their number is unknown.
pub fn gap(missed: u64) -> Event {
    let kind = EventKind::Gap.into();
    Event { version: VERSION, kind, at: Some(time::now()), missed, ..Event::default() }
}
