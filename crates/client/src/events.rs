//! Lifecycle events, followed across dropped connections.

use std::{
    collections::{HashSet, VecDeque},
    time::{Duration, SystemTime},
};

use futures::stream::BoxStream;

use crate::{
    Client, Error, Result,
    retry::{Repeat, rpc},
    time, v1,
};

/// One node's events can overtake another's, so a new stream begins this long before the last.
const OVERLAP: Duration = Duration::from_secs(30);
const REMEMBERED: usize = 10_000;

/// It ends only after an error.
pub type Events = BoxStream<'static, Result<v1::Event>>;

impl Client {
    /// Follows this tenant's events from the moment that it returns, or from `since`. Repeats of
    /// recent events are left out. Order one sandbox's by `epoch` and `sequence`.
    pub async fn watch(&self, mut filter: v1::WatchEventsRequest) -> Result<Events> {
        let first = filter.since.map_or_else(SystemTime::now, |it| time::system(Some(it)));
        let mut events = self.call(rpc!(events.watch), filter.clone()).await?;
        let (client, mut backoff) = (self.clone(), self.backoff(Repeat::Safe));
        Ok(Box::pin(async_stream::try_stream! {
            let (mut since, mut recent) = (first, Recent::default());
            loop {
                let error = match events.message().await {
                    Ok(Some(event)) => {
                        since = since.max(time::system(event.at) - OVERLAP);
                        if recent.is_new(&event) {
                            yield event;
                        }
                        continue;
                    }
                    Ok(None) => Error::Interrupted("the events ended".into()),
                    Err(status) => status.into(),
                };
                backoff.after(error).await?;
                filter.since = Some(since.into());
                events = client.call(rpc!(events.watch), filter.clone()).await?;
                backoff.progress();
            }
        }))
    }
}

type Identity = (String, u64, u64);

#[derive(Default)]
struct Recent {
    order: VecDeque<Identity>,
    seen: HashSet<Identity>,
}

impl Recent {
    fn is_new(&mut self, event: &v1::Event) -> bool {
        if event.kind() == v1::EventKind::Gap {
            return true;
        }
        let identity = (event.sandbox_id.clone(), event.epoch, event.sequence);
        if !self.seen.insert(identity.clone()) {
            return false;
        }
        self.order.push_back(identity);
        if self.order.len() > REMEMBERED {
            self.order.pop_front().map(|oldest| self.seen.remove(&oldest));
        }
        true
    }
}
