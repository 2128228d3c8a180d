//! Both feeds against one suite, and Kafka's against outages and wrong credentials.

mod broker;
mod credentials;
mod outage;
mod suite;

use std::time::Duration;

use coppice_events::Feed;
use coppice_proto::{
    Reason, Replies,
    v1::{Event, EventKind},
};
use futures::StreamExt;
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(120);

fn event(sandbox: &str, sequence: u64) -> Event {
    let kind = EventKind::Created.into();
    Event { kind, sandbox_id: sandbox.into(), epoch: 1, sequence, ..Event::default() }
}

/// Tries again while the feed is still connecting.
async fn watch(feed: &dyn Feed) -> Replies<Event> {
    let connected = async {
        loop {
            match feed.watch(None).await {
                Ok(events) => return events,
                Err(status) => assert_eq!(Reason::of(&status), Some(Reason::Unavailable)),
            }
        }
    };
    timeout(PATIENCE, connected).await.expect("a connected feed")
}

async fn next(events: &mut Replies<Event>) -> Event {
    timeout(PATIENCE, events.next()).await.expect("an event in time").unwrap().unwrap()
}

/// The sequence numbers of the next `count` events.
async fn sequences(events: &mut Replies<Event>, count: usize) -> Vec<u64> {
    let mut seen = Vec::new();
    for _ in 0..count {
        seen.push(next(events).await.sequence);
    }
    seen
}
