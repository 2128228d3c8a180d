//! Tars for `COPY`. They go to layer storage as they came, and only a guest ever opens one.

use std::future::ready;

use coppice_proto::{
    Link, Reason, ids,
    internal::{CacheRecord, PutLayerRequest, ReadLayerRequest},
    v1::{CopyRequest, UploadRequest, files_client::FilesClient},
};
use coppice_records::{Transaction, keys};
use coppice_relay::{peek, resume};
use futures::{StreamExt, stream};
use tonic::{Result, Streaming};

use super::{cache, holds::Hold, trim::UPLOAD_BUDGET};
use crate::{Gateway, limits};

const MAX_BYTES: u64 = 8 << 30;
/// The cache's keys for uploads. One that is still arriving has no key of the caller's yet.
const STORED: &str = "upload/";
pub const ARRIVING: &str = "arriving/";

impl Gateway {
    pub(crate) async fn store_upload(
        &self,
        tenant: &str,
        mut parts: Streaming<UploadRequest>,
    ) -> Result<()> {
        let first = peek(&mut parts).await?;
        let (key, size) = (first.key.clone(), first.size);
        limits::upload_key(&key)?;
        if size > MAX_BYTES {
            let message = format!("an upload has at most {} GiB", MAX_BYTES >> 30);
            return Err(Reason::InvalidArgument.error(message));
        }
        let layer = self.builds.holds.hold(&ids::layer());
        let entry = CacheRecord {
            tenant: tenant.into(),
            key: format!("{ARRIVING}{}", layer.id),
            layer_id: layer.id.clone(),
            bytes: size,
            ..CacheRecord::default()
        };
        self.records().commit(cache::put(Transaction::new(), entry.clone())).await?;

        let mut layer_id = layer.id.clone();
        let parts = resume(first, parts).map(move |UploadRequest { data, .. }| PutLayerRequest {
            layer_id: std::mem::take(&mut layer_id),
            size,
            data,
        });
        let stored = if self.arriving_bytes(tenant).await? > UPLOAD_BUDGET {
            Err(Reason::NoCapacity.error("too much of the tenant's uploads is still arriving"))
        } else {
            self.layer_store().put(parts).await.map(drop)
        };
        let mut change = Transaction::new().remove(&keys::build_cache(tenant, &entry.key));
        if stored.is_ok() {
            change = cache::put(change, CacheRecord { key: format!("{STORED}{key}"), ..entry });
        }
        self.records().commit(change).await?;
        self.builds.cache_grew.notify_one();
        stored
    }

    pub(super) async fn arriving_bytes(&self, tenant: &str) -> Result<u64> {
        let arriving = self.records().list(&keys::build_cache(tenant, ARRIVING)).await?;
        Ok(arriving.iter().map(|it| it.value.bytes).sum())
    }

    /// A hold on its layer.
    pub(crate) async fn upload_of(&self, tenant: &str, key: &str) -> Result<Option<Hold>> {
        limits::upload_key(key)?;
        self.cached(tenant, &format!("{STORED}{key}")).await
    }

    pub(super) async fn copy_upload(
        &self,
        tenant: &str,
        key: &str,
        mut files: FilesClient<Link>,
        first: CopyRequest,
    ) -> Result<()> {
        let missing = || Reason::InvalidArgument.error(format!("nothing was uploaded as {key}"));
        let layer = self.upload_of(tenant, key).await?.ok_or_else(missing)?;
        let whole = ReadLayerRequest { layer_id: layer.id.clone(), ..ReadLayerRequest::default() };
        let chunks = self.layer_store().read(whole).await?.into_inner();
        // A read error cuts the tar short, which the guest refuses.
        let rest = chunks.scan((), |(), chunk| {
            ready(chunk.ok().map(|it| CopyRequest { data: it.data, ..CopyRequest::default() }))
        });
        files.copy(stream::once(ready(first)).chain(rest)).await.map(drop)
    }
}
