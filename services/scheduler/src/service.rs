use std::sync::Arc;

use coppice_proto::{
    Reason,
    internal::{
        AdmitRequest, DescribeClusterRequest, NodeStatus, PlaceRequest, Placement, PulseRequest,
        PulseResponse, ReportResponse, TenantAcquireLease, TenantLeaseRef, TenantListLeases,
        scheduler_server::Scheduler,
    },
    v1::{DeleteResponse, Description, Lease, ListLeasesResponse},
};
use tokio::sync::watch;
use tonic::{Request, Response, Result};

use crate::{Leader, admission::Grants};

pub struct Service(pub watch::Receiver<Option<Arc<Leader>>>);

impl Service {
    fn leader(&self) -> Result<Arc<Leader>> {
        self.0.borrow().clone().ok_or_else(coppice_peers::standing_by)
    }
}

#[tonic::async_trait]
impl Scheduler for Service {
    type AdmitStream = Grants;

    async fn report(&self, call: Request<NodeStatus>) -> Result<Response<ReportResponse>> {
        if call.get_ref().info.as_ref().is_none_or(|info| info.id.is_empty()) {
            return Err(Reason::InvalidArgument.error("name the node"));
        }
        self.leader()?.admission.report(call.into_inner());
        Ok(Response::new(ReportResponse {}))
    }

    async fn admit(&self, call: Request<AdmitRequest>) -> Result<Response<Grants>> {
        self.leader()?.admission.admit(call.into_inner()).map(Response::new)
    }

    async fn place(&self, call: Request<PlaceRequest>) -> Result<Response<Placement>> {
        let node_id = self.leader()?.admission.place(call.get_ref()).await?;
        Ok(Response::new(Placement { node_id }))
    }

    async fn describe(
        &self,
        call: Request<DescribeClusterRequest>,
    ) -> Result<Response<Description>> {
        let tenant = call.into_inner().tenant;
        let (nodes, queued) = self.leader()?.admission.describe(&tenant).await;
        let (version, queued) = (env!("CARGO_PKG_VERSION").into(), queued as u32);
        Ok(Response::new(Description { version, tenant, nodes, queued }))
    }

    async fn pulse(&self, _: Request<PulseRequest>) -> Result<Response<PulseResponse>> {
        self.leader()?.leases.pulse();
        Ok(Response::new(PulseResponse {}))
    }

    async fn acquire_lease(&self, call: Request<TenantAcquireLease>) -> Result<Response<Lease>> {
        let TenantAcquireLease { tenant, request } = call.into_inner();
        self.leader()?.leases.acquire(&tenant, request.unwrap_or_default()).await.map(Response::new)
    }

    async fn renew_lease(&self, call: Request<TenantLeaseRef>) -> Result<Response<Lease>> {
        let TenantLeaseRef { tenant, lease } = call.into_inner();
        self.leader()?.leases.renew(&tenant, &lease.unwrap_or_default()).await.map(Response::new)
    }

    async fn release_lease(
        &self,
        call: Request<TenantLeaseRef>,
    ) -> Result<Response<DeleteResponse>> {
        let TenantLeaseRef { tenant, lease } = call.into_inner();
        let (leader, lease) = (self.leader()?, lease.unwrap_or_default());
        leader.leases.release(&tenant, &lease).await?;
        leader.janitor.cleared(&lease.lease_id).await?;
        Ok(Response::new(DeleteResponse {}))
    }

    async fn list_leases(
        &self,
        call: Request<TenantListLeases>,
    ) -> Result<Response<ListLeasesResponse>> {
        let leases = self.leader()?.leases.list(&call.get_ref().tenant).await?;
        Ok(Response::new(ListLeasesResponse { leases }))
    }
}
