//! One heartbeat that owns a trainer's sandboxes and checkpoints.

use std::{ops::Deref, sync::Arc, thread, time::Duration};

use tokio::{
    runtime,
    sync::watch,
    time::{Instant, sleep_until, timeout},
};
use tonic::Status;

use crate::{Client, Error, Reason, Result, retry::rpc, time, v1};

const SOONEST_RETRY: Duration = Duration::from_millis(100);
/// A slow answer is still an answer, however short the lease.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(2);

/// A held lease. It dereferences to a [`Client`] whose new sandboxes belong to it.
///
/// The heartbeat has a thread and a connection of its own, so neither a blocked runtime nor a flood
/// of calls holds it up. Dropping the lease stops it, and the server deletes all that the lease
/// owns after its `ttl` and `grace`. [`Self::release`] does so at once.
#[derive(Debug)]
pub struct Lease {
    client: Client,
    record: v1::Lease,
    loss: watch::Receiver<Option<Status>>,
}

impl Client {
    /// A lease that lapses 30 seconds after its last heartbeat.
    pub async fn lease(&self) -> Result<Lease> {
        self.lease_with(<_>::default()).await
    }

    /// Makes a lease with five minutes of grace, or takes over the one of this name with all that it
    /// owns, as a restarted trainer does.
    pub async fn named_lease(&self, name: &str) -> Result<Lease> {
        self.lease_with(v1::AcquireLeaseRequest { name: name.into(), ..<_>::default() }).await
    }

    pub async fn lease_with(&self, request: v1::AcquireLeaseRequest) -> Result<Lease> {
        // A repeat takes a named lease over from itself, or leaves an empty one to lapse.
        let record = self.call(rpc!(leases.acquire), request).await?;
        let (report, loss) = watch::channel(None);
        let (client, held) = (self.clone(), record.clone());
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        thread::Builder::new().name("coppice-lease".into()).spawn(move || {
            runtime.block_on(async {
                tokio::select! {
                    refusal = heartbeat(client, held) => drop(report.send(Some(refusal))),
                    () = report.closed() => {}
                }
            });
        })?;
        Ok(Lease { client: self.with_lease(&record.id), record, loss })
    }

    pub async fn list_leases(&self) -> Result<Vec<v1::Lease>> {
        Ok(self.call(rpc!(leases.list), v1::ListLeasesRequest {}).await?.leases)
    }

    /// Ends a lease whoever holds it, and returns once all that it owned is deleted.
    pub async fn release_lease(&self, lease_id: &str) -> Result<()> {
        self.release_as(v1::LeaseRef { lease_id: lease_id.into(), generation: 0 }).await
    }

    async fn release_as(&self, holder: v1::LeaseRef) -> Result<()> {
        self.remove(rpc!(leases.release), holder, Reason::LeaseNotFound).await
    }
}

impl Lease {
    pub fn id(&self) -> &str {
        &self.record.id
    }

    /// As it was acquired. A `generation` above one means that it was taken over.
    pub fn record(&self) -> &v1::Lease {
        &self.record
    }

    /// The running and paused sandboxes that it owns.
    pub async fn sandboxes(&self) -> Result<Vec<v1::Sandbox>> {
        let filter = v1::ListSandboxesRequest { lease_id: self.id().into(), ..<_>::default() };
        self.client.list_with(filter).await
    }

    /// Resolves if the server refuses a heartbeat: the lease has ended or was taken over, or the key
    /// was revoked. An outage is no loss.
    pub async fn lost(&self) -> Error {
        let mut loss = self.loss.clone();
        let refusal = loss.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        refusal.map_or_else(|| Error::Interrupted("the heartbeat stopped".into()), Error::from)
    }

    /// Returns once all that it owned is deleted. Fails, and deletes nothing, if it was taken over.
    pub async fn release(self) -> Result<()> {
        self.client.release_as(holder(&self.record)).await
    }
}

impl Deref for Lease {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

fn holder(lease: &v1::Lease) -> v1::LeaseRef {
    v1::LeaseRef { lease_id: lease.id.clone(), generation: lease.generation }
}

/// Goes on through every failure but a refusal, which it returns.
async fn heartbeat(mut client: Client, lease: v1::Lease) -> Status {
    let period = (time::duration(lease.ttl.unwrap_or_default()) / 4).max(SOONEST_RETRY);
    client.gateways = Arc::new(client.gateways.afresh(0));
    let mut next = Instant::now() + period;
    loop {
        sleep_until(next).await;
        let (began, mut leases) = (Instant::now(), client.raw().leases());
        next = began + (period / 8).max(SOONEST_RETRY);
        match timeout(period.max(SHORTEST_TIMEOUT), leases.renew(holder(&lease))).await {
            Ok(Ok(_)) => next = began + period,
            Ok(Err(status)) => {
                use Reason::{LeaseNotFound, LeaseTaken, Unauthenticated};
                if let Some(LeaseNotFound | LeaseTaken | Unauthenticated) = Reason::of(&status) {
                    return status;
                }
            }
            Err(_silent) => client.gateways = Arc::new(client.gateways.afresh(1)),
        }
    }
}
