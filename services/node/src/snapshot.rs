//! From a capture to a snapshot in the catalogue. A durable one is published twice: as pending, so
//! that its layers are named while they are stored, and then for use.

use std::collections::HashSet;

use coppice_proto::{
    Reason, ids,
    internal::{GuestDefaults, LayerIds, Manifest, SnapshotRecord},
    time,
    v1::{CreateSnapshotRequest, Snapshot},
};
use coppice_records::{Guard, Transaction, keys};
use futures::FutureExt;
use sha2::{Digest, Sha256};
use tonic::Result;

use crate::{Node, guest::Captured};

/// Layers that a new record takes over from another snapshot.
pub struct Loan {
    pub lender_id: String,
    pub layers: Vec<String>,
}

/// The id of the snapshot that these inputs always give.
pub fn id_for(inputs: &[&[u8]]) -> String {
    format!("{}{}", ids::SNAPSHOT_PREFIX, ids::from_bytes(&Sha256::digest(inputs.concat())))
}

impl Node {
    pub(crate) async fn take_snapshot(self, request: CreateSnapshotRequest) -> Result<Snapshot> {
        let id = request.sandbox_id.clone();
        let record = self.ask(&id, |owner| owner.snapshot(request).boxed()).await?;
        Ok(self.complete(record).await?.snapshot.unwrap_or_default())
    }

    /// Fills in what follows from the capture.
    pub(crate) fn describe(
        &self,
        snapshot: Snapshot,
        captured: Captured,
        tenant: String,
        defaults: Option<GuestDefaults>,
    ) -> SnapshotRecord {
        let Captured { manifest, added_memory_bytes, added_disk_bytes, .. } = captured;
        SnapshotRecord {
            pending: !snapshot.node_local,
            snapshot: Some(Snapshot {
                resources: manifest.resources,
                disk_only: !manifest.has_memory(),
                added_memory_bytes,
                added_disk_bytes,
                created_at: Some(time::now()),
                ..snapshot
            }),
            tenant,
            manifest: Some(manifest),
            defaults,
            node_id: self.config.id.clone(),
            ..SnapshotRecord::default()
        }
    }

    /// Writes a new record, as long as its lender still names the layers. That the lender's id
    /// exists is not enough: an image that is pulled again has its old id and new layers.
    pub(crate) async fn claim(
        &self,
        record: SnapshotRecord,
        loan: Option<Loan>,
    ) -> Result<SnapshotRecord> {
        loop {
            let mut put = Transaction::new().put(&keys::snapshot(record.id()), &record);
            if let Some(Loan { lender_id, layers }) = &loan {
                let key = keys::snapshot(lender_id);
                let lender = self.records().get(&key)?;
                let named =
                    lender.iter().flat_map(|it| &it.value.manifest).flat_map(Manifest::layers);
                if !HashSet::<&String>::from_iter(named).is_superset(&layers.iter().collect()) {
                    let message =
                        format!("snapshot {lender_id} was deleted while it was being built on");
                    return Err(Reason::Unavailable.error(message));
                }
                put = put.when(Guard::unchanged(&key, lender.as_ref()));
            }
            if self.records().commit(put).await?.is_some() {
                return Ok(record);
            }
        }
    }

    /// Makes a pending snapshot durable and usable, or withdraws it.
    pub(crate) async fn complete(&self, mut record: SnapshotRecord) -> Result<SnapshotRecord> {
        if !std::mem::take(&mut record.pending) {
            return Ok(record);
        }
        let completion = async {
            self.upload(&record.manifest.clone().unwrap_or_default()).await?;
            self.catalog().publish(record.clone()).await
        };
        if let Err(error) = completion.await {
            self.withdraw(&record).await?;
            return Err(error);
        }
        Ok(record)
    }

    pub(crate) fn usable_snapshot(&self, id: &str) -> Result<Option<SnapshotRecord>> {
        Ok(self.records().get(&keys::snapshot(id))?.map(|it| it.value).filter(|it| !it.pending))
    }

    /// Removes a record that callers cannot see, and so has no name.
    pub(crate) async fn withdraw(&self, record: &SnapshotRecord) -> Result<()> {
        self.records()
            .commit(Transaction::new().remove(&keys::snapshot(record.id())))
            .await
            .map(drop)
    }

    pub(crate) async fn upload(&self, manifest: &Manifest) -> Result<()> {
        self.disk_server()
            .upload(LayerIds { ids: manifest.layers().cloned().collect() })
            .await
            .map(drop)
    }
}
