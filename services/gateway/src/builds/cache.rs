//! What a tenant's builds keep for later ones. A step's key is made from the snapshot that it
//! starts from, so doing one step anew leaves every later one without a match.

use coppice_proto::{internal::CacheRecord, time};
use coppice_records::{Guard, Transaction, keys};
use sha2::{Digest, Sha256};
use tonic::Result;

use super::holds::Hold;
use crate::Gateway;

pub fn digest(parent_id: &str, work: &[u8]) -> String {
    let digest = Sha256::new().chain_update(parent_id).chain_update("\n").chain_update(work);
    digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Gateway {
    /// A hold on the entry's snapshot or layer.
    pub(super) async fn cached(&self, tenant: &str, key: &str) -> Result<Option<Hold>> {
        let key = keys::build_cache(tenant, key);
        while let Some(stored) = self.records().get(&key).await? {
            let entry = CacheRecord { used_at: Some(time::now()), ..stored.value.clone() };
            let hold = self.builds.holds.hold(content(&entry));
            // A sweep that planned before the hold loses to this write, or this write to it.
            let touch = Transaction::new().when(Guard::unchanged(&key, Some(&stored)));
            if self.records().commit(touch.put(&key, &entry)).await?.is_some() {
                return Ok(Some(hold));
            }
        }
        Ok(None)
    }
}

/// Its snapshot's or its layer's id.
pub fn content(entry: &CacheRecord) -> &str {
    if entry.layer_id.is_empty() { &entry.snapshot_id } else { &entry.layer_id }
}

pub fn put(change: Transaction, entry: CacheRecord) -> Transaction {
    let entry = CacheRecord { used_at: Some(time::now()), ..entry };
    change.put(&keys::build_cache(&entry.tenant, &entry.key), &entry)
}
