//! `coppice.v1.Leases`, which the scheduler keeps.

use std::{convert::Infallible, time::Duration};

use coppice_proto::{
    internal::{PulseRequest, TenantAcquireLease, TenantLeaseRef, TenantListLeases},
    refusals::lease_not_found,
    v1::{leases_server::Leases, *},
};
use coppice_records::keys;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tonic::{Request, Response, Result};

use crate::{Caller, Gateway, limits};

const PULSE_PERIOD: Duration = Duration::from_millis(500);

#[tonic::async_trait]
impl Leases for Gateway {
    async fn acquire(&self, call: Request<AcquireLeaseRequest>) -> Result<Response<Lease>> {
        let (Caller { tenant, .. }, request) = Caller::with(call)?;
        limits::lease(&request)?;
        self.scheduler().acquire_lease(TenantAcquireLease { tenant, request: Some(request) }).await
    }

    async fn renew(&self, call: Request<LeaseRef>) -> Result<Response<Lease>> {
        self.scheduler().renew_lease(reference(call)?).await
    }

    async fn release(&self, call: Request<LeaseRef>) -> Result<Response<DeleteResponse>> {
        self.scheduler().release_lease(reference(call)?).await
    }

    async fn list(&self, call: Request<ListLeasesRequest>) -> Result<Response<ListLeasesResponse>> {
        let tenant = Caller::of(call.extensions())?.tenant;
        self.scheduler().list_leases(TenantListLeases { tenant }).await
    }
}

impl Gateway {
    /// Tells the scheduler that heartbeats can be accepted, for as long as it is polled.
    pub(crate) async fn keep_pulsing(&self) -> Infallible {
        let mut ticks = interval(PULSE_PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            // A pulse that is lost only gives leases more time.
            drop(timeout(2 * PULSE_PERIOD, self.scheduler().pulse(PulseRequest {})).await);
        }
    }

    /// Another tenant's lease looks like one that never existed. Empty means none.
    pub(crate) async fn check_lease(&self, caller: &Caller, id: &str) -> Result<()> {
        if id.is_empty() {
            return Ok(());
        }
        let read =
            async { Ok(self.records().get(&keys::lease(id)).await?.map(|it| it.value.tenant)) };
        let owner = self.state.lease_owners.get(id.into(), read).await?;
        let is_own = owner.as_ref() == Some(&caller.tenant);
        if is_own { Ok(()) } else { Err(lease_not_found(id)) }
    }
}

fn reference(call: Request<LeaseRef>) -> Result<TenantLeaseRef> {
    let (Caller { tenant, .. }, lease) = Caller::with(call)?;
    limits::lease_id(&lease.lease_id)?;
    Ok(TenantLeaseRef { tenant, lease: Some(lease) })
}
