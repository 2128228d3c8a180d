//! The installation: its keys, quotas and nodes. All but `describe` need an administrator's key.

use crate::{
    Client, Reason, Result,
    retry::{Repeat, rpc},
    v1,
};

impl Client {
    /// The server's version, the caller's tenant, and the nodes with their hypervisors.
    pub async fn describe(&self) -> Result<v1::Description> {
        self.call(rpc!(admin.describe), v1::DescribeRequest {}).await
    }

    /// The reply is the only place where the secret ever appears.
    pub async fn create_key(&self, tenant: &str, admin: bool) -> Result<v1::CreateKeyResponse> {
        let request = v1::CreateKeyRequest { tenant: tenant.into(), admin };
        self.call_as(Repeat::NoEffect, rpc!(admin.create_key), request).await
    }

    pub async fn list_keys(&self) -> Result<Vec<v1::ApiKey>> {
        Ok(self.call(rpc!(admin.list_keys), v1::ListKeysRequest {}).await?.keys)
    }

    pub async fn revoke_key(&self, key_id: &str) -> Result<()> {
        let request = v1::RevokeKeyRequest { key_id: key_id.into() };
        self.remove(rpc!(admin.revoke_key), request, Reason::KeyNotFound).await
    }

    /// Replaces a tenant's quota. Zero is no limit.
    pub async fn set_quota(&self, quota: v1::Quota) -> Result<v1::Quota> {
        self.call(rpc!(admin.set_quota), quota).await
    }

    pub async fn list_quotas(&self) -> Result<Vec<v1::Quota>> {
        Ok(self.call(rpc!(admin.list_quotas), v1::ListQuotasRequest {}).await?.quotas)
    }

    /// Stops placing on a node, and returns once its sandboxes have moved off.
    pub async fn drain_node(&self, node_id: &str) -> Result<v1::DrainNodeResponse> {
        let request = v1::DrainNodeRequest { node_id: node_id.into(), undo: false };
        self.call(rpc!(admin.drain_node), request).await
    }

    /// Lets a drained node take sandboxes again.
    pub async fn undrain_node(&self, node_id: &str) -> Result<()> {
        let request = v1::DrainNodeRequest { node_id: node_id.into(), undo: true };
        self.call(rpc!(admin.drain_node), request).await.map(drop)
    }
}
