//! The installation and its keys.

use crate::{Client, Result, v1};

impl Client {
    /// The server's version, the caller's tenant, and the nodes with their hypervisors.
    pub async fn describe(&self) -> Result<v1::Description> {
        Ok(self.raw().admin().describe(v1::DescribeRequest {}).await?.into_inner())
    }

    /// The reply is the only place where the secret ever appears.
    pub async fn create_key(&self, tenant: &str, admin: bool) -> Result<v1::CreateKeyResponse> {
        let request = v1::CreateKeyRequest { tenant: tenant.into(), admin };
        Ok(self.raw().admin().create_key(request).await?.into_inner())
    }

    pub async fn list_keys(&self) -> Result<Vec<v1::ApiKey>> {
        Ok(self.raw().admin().list_keys(v1::ListKeysRequest {}).await?.into_inner().keys)
    }

    pub async fn revoke_key(&self, key_id: &str) -> Result<()> {
        self.raw().admin().revoke_key(v1::RevokeKeyRequest { key_id: key_id.into() }).await?;
        Ok(())
    }
}
