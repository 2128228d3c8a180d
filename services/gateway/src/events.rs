//! `coppice.v1.Events`.

use std::future::ready;

use coppice_proto::{
    Replies, time,
    v1::{Event, EventKind, WatchEventsRequest, events_server::Events},
};
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Result};

use crate::{Caller, Gateway, limits, listing::has_labels};

#[tonic::async_trait]
impl Events for Gateway {
    type WatchStream = Replies<Event>;

    async fn watch(&self, call: Request<WatchEventsRequest>) -> Result<Response<Replies<Event>>> {
        let (caller, filter) = Caller::with(call)?;
        limits::labels(&filter.labels)?;
        limits::length("sandbox id", &filter.sandbox_id, limits::MAX_NAME_BYTES)?;
        let since = filter.since.map(|since| time::system(Some(since)));
        let events = self.state.config.events.watch(since).await?;
        let passes = move |event: &Event| {
            event.kind() == EventKind::Gap
                || (event.tenant == caller.tenant
                    && ["", &event.sandbox_id].contains(&filter.sandbox_id.as_str())
                    && has_labels(&event.labels, &filter.labels))
        };
        Ok(Response::new(events.try_filter(move |event| ready(passes(event))).boxed()))
    }
}
