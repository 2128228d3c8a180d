//! Calls between gateways, about the little that lives in only one of them.

use std::collections::HashSet;

use coppice_proto::{
    Link,
    internal::{
        ListHoldsRequest, ListHoldsResponse, StopWorkRequest, StopWorkResponse, TenantReadBuild,
        TenantStartBuild,
        gateway_client::GatewayClient,
        gateway_server::{self, GatewayServer},
    },
    v1::{Build, ReadBuildResponse},
};
use coppice_records::keys;
use futures::future::try_join_all;
use tonic::{Request, Response, Result, service::Routes};

use crate::{Caller, Gateway, links::explained};

/// Of a gateway's list of holds, or a page of a build's log.
const LARGEST_REPLY: usize = 64 << 20;

impl Gateway {
    /// What other gateways call.
    pub fn internal_routes(&self) -> Routes {
        Routes::new(GatewayServer::new(self.clone()))
    }

    /// `None` if it is not registered, and so counts as dead. This gateway is its own colleague.
    pub(crate) async fn colleague(&self, id: &str) -> Result<Option<GatewayClient<Link>>> {
        let link = if id == self.id() {
            Link::new(GatewayServer::new(self.clone()))
        } else if self.records().get(&keys::gateway(id)).await?.is_some() {
            explained("another gateway", self.peers().gateway(id)?)
        } else {
            return Ok(None);
        };
        Ok(Some(GatewayClient::new(link).max_decoding_message_size(LARGEST_REPLY)))
    }

    /// Returns once that build or attempt is over.
    pub(crate) async fn stop_work(&self, gateway_id: &str, id: &str, why: &str) -> Result<()> {
        if let Some(mut gateway) = self.colleague(gateway_id).await? {
            gateway.stop_work(StopWorkRequest { id: id.into(), why: why.into() }).await?;
        }
        Ok(())
    }

    pub(crate) async fn holds_of(&self, gateway_id: &str) -> Result<Vec<String>> {
        let Some(mut gateway) = self.colleague(gateway_id).await? else { return Ok(Vec::new()) };
        Ok(gateway.list_holds(ListHoldsRequest {}).await?.into_inner().ids)
    }

    /// Fails unless every registered gateway answers.
    pub(crate) async fn all_holds(&self) -> Result<HashSet<String>> {
        let registered = self.records().list(&keys::gateway("")).await?;
        let mut ids: HashSet<_> = registered.into_iter().map(|it| it.value.id).collect();
        ids.insert(self.id().into());
        let holds = try_join_all(ids.iter().map(|id| self.holds_of(id))).await?;
        Ok(holds.into_iter().flatten().collect())
    }
}

#[tonic::async_trait]
impl gateway_server::Gateway for Gateway {
    async fn start_build(&self, call: Request<TenantStartBuild>) -> Result<Response<Build>> {
        let TenantStartBuild { tenant, admin, request } = call.into_inner();
        let started = self.begin_build(Caller { tenant, admin }, request.unwrap_or_default());
        started.await.map(Response::new)
    }

    async fn read_build(
        &self,
        call: Request<TenantReadBuild>,
    ) -> Result<Response<ReadBuildResponse>> {
        let TenantReadBuild { tenant, request } = call.into_inner();
        self.follow_build(&tenant, request.unwrap_or_default()).await.map(Response::new)
    }

    async fn stop_work(
        &self,
        call: Request<StopWorkRequest>,
    ) -> Result<Response<StopWorkResponse>> {
        let StopWorkRequest { id, why } = call.into_inner();
        self.builds.cancel(&id, &why).await;
        self.state.attempts.stop(&id).await;
        Ok(Response::new(StopWorkResponse {}))
    }

    async fn list_holds(
        &self,
        _: Request<ListHoldsRequest>,
    ) -> Result<Response<ListHoldsResponse>> {
        Ok(Response::new(ListHoldsResponse { ids: self.builds.held_ids() }))
    }
}
