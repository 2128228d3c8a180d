//! Waiting at the scheduler for room, through its failovers and through nodes' refusals.

use std::time::Duration;

use coppice_proto::{
    Reason, Replies,
    internal::{AdmitRequest, Grant, PlaceRequest},
    time,
    v1::Queueing,
};
use futures::StreamExt;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::{Result, Status, Streaming};

use crate::{Gateway, call::WaitLimit};

/// How long a request outlasts the lack of any scheduler.
const FAILOVER_LIMIT: Duration = Duration::from_secs(30);
const FAILOVER_PAUSE: Duration = Duration::from_millis(100);
/// The scheduler ends a wait. This is for one that has frozen.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// The scheduler learns of a full node a moment late, so even a request that does not wait gets
/// these tries.
const FREE_TRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Queue {
    gateway: Gateway,
    request: AdmitRequest,
    began: Instant,
    until: Instant,
}

impl Gateway {
    pub(crate) fn queue(
        &self,
        tenant: &str,
        place: PlaceRequest,
        queueing: Option<Queueing>,
        WaitLimit(limit): WaitLimit,
    ) -> Queue {
        let began = Instant::now();
        let own_limit = queueing.and_then(|it| it.max_wait).map(|it| began + time::duration(it));
        let request =
            AdmitRequest { place: Some(place), tenant: tenant.into(), count: 0, queueing };
        Queue {
            gateway: self.clone(),
            request,
            began,
            until: own_limit.unwrap_or(limit).min(limit),
        }
    }
}

impl Queue {
    /// Grants that add up to `count`, unless an error ends them. Dropping them leaves the queue.
    pub async fn join(&self, count: u32) -> Result<Replies<Grant>> {
        let (queue, mut grants) = (self.clone(), self.admit(count).await?);
        let grants = async_stream::try_stream! {
            let mut left = count;
            while left > 0 {
                let patience = queue.until.max(Instant::now()) + SILENCE_LIMIT;
                match timeout_at(patience, grants.message()).await.map_err(|_| silent())? {
                    Ok(Some(grant)) => {
                        left = left.saturating_sub(grant.count);
                        yield grant;
                    }
                    Err(error) if Reason::of(&error) != Some(Reason::Unavailable) => Err(error)?,
                    _ => {
                        queue.may_go_on()?;
                        sleep(FAILOVER_PAUSE).await;
                        grants = queue.admit(left).await?;
                    }
                }
            }
        };
        Ok(grants.boxed())
    }

    /// How long to pause before joining again, when `refusals` in a row came before this one.
    pub fn pause_after(&self, refusal: Status, refusals: u32) -> Result<Duration> {
        let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(refusals)).min(LONGEST_PAUSE);
        if refusals >= FREE_TRIES && pause > self.left() {
            return Err(refusal);
        }
        metrics::counter!("coppice_gateway_requeues_total").increment(1);
        Ok(pause)
    }

    pub fn waited(&self) -> Duration {
        self.began.elapsed()
    }

    fn left(&self) -> Duration {
        self.until.saturating_duration_since(Instant::now())
    }

    fn may_go_on(&self) -> Result<()> {
        if self.left() > FAILOVER_PAUSE { Ok(()) } else { Err(silent()) }
    }

    async fn admit(&self, count: u32) -> Result<Streaming<Grant>> {
        let patience = Instant::now() + FAILOVER_LIMIT;
        loop {
            let mut request = AdmitRequest { count, ..self.request.clone() };
            request.queueing.get_or_insert_default().max_wait = Some(time::span(self.left()));
            match self.gateway.scheduler().admit(request).await {
                Err(error)
                    if Reason::of(&error) == Some(Reason::Unavailable)
                        && Instant::now() < patience
                        && self.may_go_on().is_ok() =>
                {
                    sleep(FAILOVER_PAUSE).await;
                }
                answer => return Ok(answer?.into_inner()),
            }
        }
    }
}

fn silent() -> Status {
    Reason::Unavailable.error("the scheduler stopped answering while this request waited for room")
}
