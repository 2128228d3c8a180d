//! Snapshots, checkpoints and fork points: a capture, and one transaction that names its layers.

use coppice_proto::{
    Reason,
    internal::{ForkPoint, HoldRequest, NodeSnapshotRequest, SnapshotRecord},
    refusals,
    v1::{EventKind, Sandbox, Snapshot},
};
use coppice_records::{Guard, Transaction, keys};
use tokio::time::Instant;
use tonic::Result;

use super::{
    background::GUESSES,
    owner::Owner,
    phase::{Phase, Verb},
    record::{lease_of, while_leased},
};
use crate::guest::{Captured, Depth};

impl Owner {
    /// The snapshot may still be pending: storing it need not hold up this sandbox.
    pub async fn snapshot(&mut self, request: NodeSnapshotRequest) -> Result<SnapshotRecord> {
        let NodeSnapshotRequest { snapshot, snapshot_id: id, request_digest } = request;
        if !request_digest.is_empty()
            && let Some(earlier) = self.earlier(&id).await?
        {
            let same = earlier.request_digest == request_digest;
            return same.then_some(earlier).ok_or_else(refusals::idempotency_conflict);
        }
        let wanted = snapshot.unwrap_or_default();
        let captured = self.capture(Depth::disk_only_if(wanted.disk_only)).await?;
        let snapshot = Snapshot {
            id,
            name: wanted.name,
            labels: wanted.labels,
            lease_id: if wanted.node_local { lease_of(&self.record).into() } else { String::new() },
            node_local: wanted.node_local,
            ..Snapshot::default()
        };
        self.keep(snapshot, captured, |record| record.request_digest = request_digest).await
    }

    pub async fn hold(&mut self, request: HoldRequest) -> Result<SnapshotRecord> {
        let HoldRequest { snapshot_id: id, disk_only, expires_at, lease_id, .. } = request;
        if let Some(earlier) = self.earlier(&id).await? {
            return Ok(earlier);
        }
        // Of a paused sandbox the children's boot takes the disk, with its unsynced writes.
        let captured = self.capture(Depth::disk_only_if(disk_only && self.is_running())).await?;
        let (access_token, traffic_token) = Default::default();
        let parent = Some(Sandbox { access_token, traffic_token, ..self.sandbox() });
        let lease_id = if lease_id.is_empty() { lease_of(&self.record).into() } else { lease_id };
        let snapshot = Snapshot { id, lease_id, node_local: true, ..Snapshot::default() };
        let mark = |record: &mut SnapshotRecord| {
            (record.fork_point, record.pending) = (Some(ForkPoint { parent, expires_at }), false);
        };
        self.keep(snapshot, captured, mark).await
    }

    /// What an earlier try of the same request made.
    async fn earlier(&self, id: &str) -> Result<Option<SnapshotRecord>> {
        match self.node.records().get(&keys::snapshot(id)).await?.map(|it| it.value) {
            Some(it) if it.pending && it.node_id != self.node.config.id => {
                Err(Reason::Unavailable.error(format!("snapshot {id} is still being stored")))
            }
            earlier => Ok(earlier),
        }
    }

    /// The sandbox's state as it is now.
    async fn capture(&mut self, depth: Depth) -> Result<Captured> {
        // Writes that a paused sandbox had not synced are in its memory alone.
        let would_lose_writes = depth == Depth::DiskOnly
            && matches!(self.phase(), Phase::Asleep | Phase::Paused { has_memory: true });
        self.obey(if would_lose_writes { Verb::UseVm } else { Verb::UseState }).await?;
        if self.phase() == Phase::Running {
            self.node.must_be_registered()?;
            let running = self.vm()?;
            if depth == Depth::Everything {
                (running.captured_at, running.guesses_left) = (Instant::now(), GUESSES);
            }
            return running.guest.capture(depth).await;
        }
        let head = self.record.head.clone().unwrap_or_default();
        Ok(Captured { manifest: head.clone(), head, ..Captured::default() })
    }

    async fn keep(
        &mut self,
        snapshot: Snapshot,
        captured: Captured,
        finish: impl FnOnce(&mut SnapshotRecord),
    ) -> Result<SnapshotRecord> {
        let (id, lease_id) = (snapshot.id.clone(), snapshot.lease_id.clone());
        let snapshot = Snapshot {
            sandbox_id: self.id.clone(),
            parent_id: self.record.snapshot_id.clone(),
            // A paused sandbox's layers are in storage already.
            node_local: snapshot.node_local && self.is_running(),
            ..snapshot
        };
        let (tenant, defaults) = (self.record.tenant.clone(), self.record.defaults.clone());
        let head = Some(captured.head.clone());
        let mut kept = self.node.describe(snapshot, captured, tenant, defaults);
        finish(&mut kept);

        let key = keys::snapshot(&id);
        let put = Transaction::new().when(Guard::at(&key, None)).put(&key, &kept);
        let event = kept.fork_point.is_none().then_some(EventKind::SnapshotTaken);
        let saving = self.save_with(while_leased(put, &lease_id), event, |record| {
            record.head = head;
            if event.is_some() {
                record.snapshot_id = id;
            }
        });
        if saving.await? {
            return Ok(kept);
        }
        self.must_be_leased(&lease_id).await.and(Err(refusals::idempotency_conflict()))
    }
}
