//! `coppice.v1.Admin`.

use coppice_proto::{
    internal::ListNodesRequest,
    time,
    v1::{admin_server::Admin, *},
};
use coppice_records::keys;
use tonic::{Request, Response, Result};

use crate::{Caller, Gateway};

#[tonic::async_trait]
impl Admin for Gateway {
    async fn describe(&self, call: Request<DescribeRequest>) -> Result<Response<Description>> {
        Ok(Response::new(Description {
            version: env!("CARGO_PKG_VERSION").into(),
            tenant: Caller::of(call.extensions())?.tenant,
            nodes: self.scheduler().list_nodes(ListNodesRequest {}).await?.into_inner().nodes,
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
        let records = self.records().list(&keys::api_keys())?;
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
}
