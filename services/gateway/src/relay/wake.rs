//! One resume for all the calls that come for a sleeping sandbox.

use std::collections::HashMap;

use coppice_proto::{
    Reason,
    v1::{Priority, Queueing, ResumeRequest},
};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::time::timeout_at;
use tonic::Result;

use super::Patience;
use crate::{Gateway, call::WaitLimit, limits::MAX_WAIT, routing::Found};

type Wake = Shared<BoxFuture<'static, Result<Found>>>;

/// The sandbox's id, the epoch that it fell asleep in, and the calls' priority.
type Key = (String, u64, Priority);

/// With how many calls wait for each.
#[derive(Default)]
pub struct Wakes(Mutex<HashMap<Key, (Wake, usize)>>);

/// The last one to go takes the wake with it, and so leaves the queue.
struct Waiter<'a> {
    wakes: &'a Wakes,
    key: Key,
}

impl Gateway {
    /// Its record once it runs.
    #[tracing::instrument(target = "phase", name = "wake", skip_all)]
    pub(crate) async fn wake(
        &self,
        found: Found,
        (WaitLimit(limit), priority): Patience,
    ) -> Result<Found> {
        let wakes = &self.state.wakes;
        let key = (found.value.id().to_owned(), found.value.epoch, priority);
        let wake = {
            let mut all = wakes.0.lock();
            let start = || (self.clone().resume_for_calls(found, priority).boxed().shared(), 0);
            let (wake, waiters) = all.entry(key.clone()).or_insert_with(start);
            *waiters += 1;
            wake.clone()
        };
        let _waiter = Waiter { wakes, key };
        let late = |_| Reason::NoCapacity.error("there was no room to wake the sandbox in time");
        timeout_at(limit, wake).await.map_err(late)?
    }

    async fn resume_for_calls(self, found: Found, priority: Priority) -> Result<Found> {
        metrics::counter!("coppice_gateway_wakes_total").increment(1);
        let id = found.value.id().to_owned();
        let queueing = Some(Queueing { priority: priority.into(), max_wait: None });
        let request =
            ResumeRequest { sandbox_id: id.clone(), queueing, ..ResumeRequest::default() };
        self.resume_sandbox(found, request, WaitLimit::after(MAX_WAIT)).await?;
        self.record(&id).await
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut all = self.wakes.0.lock();
        match all.get_mut(&self.key) {
            Some((_, waiters @ 2..)) => *waiters -= 1,
            _ => drop(all.remove(&self.key)),
        }
    }
}
