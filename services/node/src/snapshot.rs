//! From a capture to a snapshot in the catalogue. A durable one is published twice: as pending, so
//! that its layers are named while they are stored, and then for use.

use std::collections::HashSet;

use coppice_proto::{
    Reason, ids,
    internal::{GuestDefaults, LayerIds, Manifest, NodeSnapshotRequest, SnapshotRecord},
    refusals, time,
    v1::Snapshot,
};
use coppice_records::{Guard, Stored, Transaction, keys};
use futures::FutureExt;
use sha2::{Digest, Sha256};
use tonic::{Result, Status};

use crate::{Node, guest::Captured, slots::RETRY_AFTER};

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
    pub(crate) async fn take_snapshot(self, request: NodeSnapshotRequest) -> Result<Snapshot> {
        let id = request.snapshot.as_ref().map(|it| it.sandbox_id.clone()).unwrap_or_default();
        let record = self.ask(&id, |owner| owner.snapshot(request).boxed()).await?;
        let withdrawn = |error: Status| match Reason::of(&error) {
            Some(Reason::SnapshotNotFound) => {
                Reason::Unavailable.error("an earlier try of this call failed, and withdrew it")
            }
            _ => error,
        };
        Ok(self.complete(record).await.map_err(withdrawn)?.snapshot.unwrap_or_default())
    }

    /// Makes a node-local snapshot durable.
    pub(crate) async fn store_snapshot(self, id: String) -> Result<SnapshotRecord> {
        let gone = || refusals::snapshot_not_found(&id);
        let found = self.usable_snapshot(&id).await?.ok_or_else(gone)?;
        if !found.is_node_local() {
            return Ok(found);
        }
        self.must_be_registered()?;
        self.upload(&found.manifest.clone().unwrap_or_default()).await?;
        let (key, stored_layers) = (&keys::snapshot(&id), &found.manifest);
        let marking = self.records().change(|view| async move {
            let now = view.get(key).await?.filter(|it| it.value.manifest == *stored_layers);
            let Stored { value: mut record, revision } = now.ok_or_else(gone)?;
            record.snapshot.get_or_insert_default().node_local = false;
            Ok((Transaction::new().when(Guard::at(key, Some(revision))).put(key, &record), record))
        });
        marking.await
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
            // Only the catalogue gives out names.
            pending: !snapshot.node_local || !snapshot.name.is_empty(),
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
        self.must_be_registered()?;
        let (key, new, loan) = (&keys::snapshot(record.id()), &record, &loan);
        let claiming = self.records().change(|view| async move {
            // Another node may have made the same image meanwhile. Its record stands.
            let earlier = view.get(key).await?;
            if let Some(usable) = earlier.as_ref().filter(|it| !it.value.pending) {
                return Ok((Transaction::new(), usable.value.clone()));
            }
            let mut put = Transaction::new().when(Guard::unchanged(key, earlier.as_ref()));
            if let Some(Loan { lender_id, layers }) = loan {
                let lender_key = keys::snapshot(lender_id);
                let lender = view.get(&lender_key).await?;
                let named =
                    lender.iter().flat_map(|it| &it.value.manifest).flat_map(Manifest::layers);
                if !HashSet::<&String>::from_iter(named).is_superset(&layers.iter().collect()) {
                    let message =
                        format!("snapshot {lender_id} was deleted while it was being built on");
                    return Err(Reason::Unavailable.error(message));
                }
                put = put.when(Guard::unchanged(&lender_key, lender.as_ref()));
            }
            Ok((put.put(key, new), new.clone()))
        });
        claiming.await
    }

    /// Makes a pending snapshot durable and usable, or withdraws it.
    pub(crate) async fn complete(&self, mut record: SnapshotRecord) -> Result<SnapshotRecord> {
        if !std::mem::take(&mut record.pending) {
            return Ok(record);
        }
        let completion = async {
            if !record.is_node_local() {
                self.upload(&record.manifest.clone().unwrap_or_default()).await?;
            }
            self.catalog().publish(record.clone()).await
        };
        let Err(error) = completion.await else { return Ok(record) };
        // A repeat of the request, or another node's pull of the same image, may have got there.
        if let Ok(Some(usable)) = self.usable_snapshot(record.id()).await {
            return Ok(usable);
        }
        record.pending = true;
        if self.withdraw(&record).await.is_err() {
            self.tasks.spawn(self.clone().withdraw_later(record));
        }
        Err(error)
    }

    /// The next start withdraws what is left when the node stops.
    async fn withdraw_later(self, record: SnapshotRecord) {
        let trying = async {
            while self.withdraw(&record).await.is_err() {
                tokio::time::sleep(RETRY_AFTER).await;
            }
        };
        self.stopping.run_until_cancelled(trying).await;
    }

    pub(crate) async fn usable_snapshot(&self, id: &str) -> Result<Option<SnapshotRecord>> {
        let found = self.records().get(&keys::snapshot(id)).await?;
        Ok(found.map(|it| it.value).filter(|it| !it.pending))
    }

    /// Removes a record that callers cannot see, and so has no name, unless it has been replaced.
    pub(crate) async fn withdraw(&self, record: &SnapshotRecord) -> Result<()> {
        let key = &keys::snapshot(record.id());
        let is_same = |it: &Stored<SnapshotRecord>| {
            it.value.node_id == record.node_id && it.value.pending == record.pending
        };
        let removal = self.records().change(|view| async move {
            let Some(stored) = view.get(key).await?.filter(is_same) else {
                return Ok((Transaction::new(), ()));
            };
            Ok((Transaction::new().when(Guard::unchanged(key, Some(&stored))).remove(key), ()))
        });
        removal.await
    }

    #[tracing::instrument(target = "phase", skip_all)]
    pub(crate) async fn upload(&self, manifest: &Manifest) -> Result<()> {
        self.disk_server()
            .upload(LayerIds { ids: manifest.layers().cloned().collect() })
            .await
            .map(drop)
    }
}
