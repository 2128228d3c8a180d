//! A snapshot with no memory of the size wanted is booted once for that size, and captured.
//! Sandboxes restore that copy.

use std::collections::HashMap;

use coppice_proto::{
    OrInternal,
    internal::{Manifest, SnapshotRecord},
    v1::{Resources, Snapshot},
};
use futures::future::{BoxFuture, FutureExt, Shared};
use parking_lot::Mutex;
use prost::Message;
use tonic::Result;

use crate::{
    Node,
    guest::{Depth, Guest},
    snapshot::{self, Loan},
};

/// The boots under way, by their copy's id. Callers that want the same one share it.
pub type Boots = Mutex<HashMap<String, Shared<BoxFuture<'static, Result<SnapshotRecord>>>>>;

impl Node {
    /// The caller holds a seat, which the boot borrows.
    pub(crate) async fn booted_copy(
        &self,
        source: SnapshotRecord,
        resources: Resources,
    ) -> Result<SnapshotRecord> {
        let id = self.copy_id(source.id(), resources);
        let copy = match self.usable_snapshot(&id).await? {
            Some(copy) => copy,
            None => self.join_boot(id, source, resources)?.await?,
        };
        self.keep_warm(&copy);
        Ok(copy)
    }

    /// A new hypervisor, kernel or envd gives a new id, and so a fresh boot.
    pub(crate) fn copy_id(&self, source_id: &str, resources: Resources) -> String {
        snapshot::id_for(&[
            format!("{}/{source_id}/", self.config.id).as_bytes(),
            &resources.encode_length_delimited_to_vec(),
            &self.platform().encode_to_vec(),
        ])
    }

    fn join_boot(
        &self,
        id: String,
        source: SnapshotRecord,
        resources: Resources,
    ) -> Result<impl Future<Output = Result<SnapshotRecord>>> {
        self.must_be_open()?;
        let node = self.clone();
        let mut boots = self.templates.boots.lock();
        let boot = boots.entry(id.clone()).or_insert_with(|| {
            let task = self.tasks.spawn(async move {
                let copy = node.boot_copy(&id, source, resources).await;
                node.templates.boots.lock().remove(&id);
                copy
            });
            task.map(|ended| ended.or_internal("booting a template")?).boxed().shared()
        });
        Ok(boot.clone())
    }

    async fn boot_copy(
        &self,
        id: &str,
        source: SnapshotRecord,
        resources: Resources,
    ) -> Result<SnapshotRecord> {
        // The last boot may have finished since the caller looked.
        if let Some(copy) = self.usable_snapshot(id).await? {
            return Ok(copy);
        }
        let passing = source.fork_point.is_some();
        let mut guest = self.boot(source.manifest.clone().unwrap_or_default(), resources).await?;
        let recorded = self.record_copy(&mut guest, id, source).await;
        guest.destroy().await;
        let copy = self.complete(recorded?).await?;
        if !passing {
            self.withdraw_stale_copies().await?;
        }
        Ok(copy)
    }

    async fn boot(&self, manifest: Manifest, resources: Resources) -> Result<Guest> {
        let resized = |disk| Manifest { resources: Some(resources), ..disk };
        if !manifest.has_memory() {
            return Guest::start(self, &resized(manifest)).await;
        }
        // The snapshot's unsynced writes are in its memory, so it has to run to give them up.
        let mut original = Guest::start(self, &manifest).await?;
        let booted = async {
            let disk = original.stop_and_capture(Depth::DiskOnly).await?.manifest;
            Guest::start(self, &resized(disk)).await
        };
        let booted = booted.await;
        original.destroy().await;
        booted
    }

    async fn record_copy(
        &self,
        guest: &mut Guest,
        id: &str,
        source: SnapshotRecord,
    ) -> Result<SnapshotRecord> {
        guest.warm_up(source.defaults.clone()).await?;
        if let Some(startup) = &source.startup {
            guest.start_up(startup).await?;
        }
        let captured = guest.stop_and_capture(Depth::Everything).await?;
        let booted_from = source.id().to_owned();
        let layers = source.manifest.iter().flat_map(Manifest::layers).cloned().collect();
        let loan = Loan { lender_id: booted_from.clone(), layers };
        let node_local = source.fork_point.is_some() || source.is_node_local();
        let snapshot = Snapshot { id: id.into(), node_local, ..Snapshot::default() };
        let copy = SnapshotRecord {
            booted_from,
            ..self.describe(snapshot, captured, source.tenant, source.defaults)
        };
        self.claim(copy, Some(loan)).await
    }
}
