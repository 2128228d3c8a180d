//! `coppice.v1.Admin`.

use coppice_proto::{
    internal::DescribeClusterRequest,
    time,
    v1::{admin_server::Admin, *},
};
use coppice_records::{Transaction, keys};
use tonic::{Request, Response, Result};

use crate::{Caller, Gateway, limits};

#[tonic::async_trait]
impl Admin for Gateway {
    async fn describe(&self, call: Request<DescribeRequest>) -> Result<Response<Description>> {
        let tenant = Caller::of(call.extensions())?.tenant;
        let request = DescribeClusterRequest { tenant: tenant.clone() };
        let cluster = self.scheduler().describe(request).await?.into_inner();
        Ok(Response::new(Description {
            version: env!("CARGO_PKG_VERSION").into(),
            tenant,
            ..cluster
        }))
    }

    async fn create_key(
        &self,
        call: Request<CreateKeyRequest>,
    ) -> Result<Response<CreateKeyResponse>> {
        Caller::of(call.extensions())?.must_be_admin("create keys")?;
        let CreateKeyRequest { tenant, admin } = call.into_inner();
        self.issue_key(&tenant, admin).await.map(Response::new)
    }

    async fn list_keys(
        &self,
        call: Request<ListKeysRequest>,
    ) -> Result<Response<ListKeysResponse>> {
        Caller::of(call.extensions())?.must_be_admin("list keys")?;
        let records = self.records().list(&keys::api_keys()).await?;
        let mut keys: Vec<_> = records.into_iter().filter_map(|stored| stored.value.key).collect();
        keys.sort_by_key(|key| time::system(key.created_at));
        Ok(Response::new(ListKeysResponse { keys }))
    }

    async fn revoke_key(
        &self,
        call: Request<RevokeKeyRequest>,
    ) -> Result<Response<DeleteResponse>> {
        Caller::of(call.extensions())?.must_be_admin("revoke keys")?;
        self.remove_key(&call.get_ref().key_id).await?;
        Ok(Response::new(DeleteResponse {}))
    }

    async fn set_quota(&self, call: Request<Quota>) -> Result<Response<Quota>> {
        let (caller, quota) = Caller::with(call)?;
        caller.must_be_admin("set quotas")?;
        limits::name("tenant", &quota.tenant)?;
        let (key, change) = (keys::quota(&quota.tenant), Transaction::new());
        let unlimited = (quota.sandboxes, quota.cpus, quota.memory_mib) == (0, 0, 0);
        let change = if unlimited { change.remove(&key) } else { change.put(&key, &quota) };
        self.records().commit(change).await?;
        Ok(Response::new(quota))
    }

    async fn list_quotas(
        &self,
        call: Request<ListQuotasRequest>,
    ) -> Result<Response<ListQuotasResponse>> {
        Caller::of(call.extensions())?.must_be_admin("list quotas")?;
        let quotas = self.records().list(&keys::quotas()).await?.into_iter().map(|it| it.value);
        Ok(Response::new(ListQuotasResponse { quotas: quotas.collect() }))
    }

    async fn drain_node(
        &self,
        call: Request<DrainNodeRequest>,
    ) -> Result<Response<DrainNodeResponse>> {
        let (caller, DrainNodeRequest { node_id, undo }) = Caller::with(call)?;
        caller.must_be_admin("drain a node")?;
        limits::length("node id", &node_id, limits::MAX_NODE_ID_BYTES)?;
        if undo {
            self.undrain(&node_id).await?;
            return Ok(Response::new(DrainNodeResponse::default()));
        }
        self.drain(&node_id).await.map(Response::new)
    }
}
