//! What callers ask of a sandbox.

use std::time::Duration;

use coppice_proto::{
    ids,
    internal::SnapshotRecord,
    time::{self, Span},
    v1::{CreateSnapshotRequest, Network, Sandbox, SandboxState, Snapshot, Transition},
};
use tonic::Result;

use super::{
    owner::Owner,
    phase::{Phase, Step, Verb},
    transitions::{deadline, retention_deadline},
};
use crate::{
    guest::{self, Captured, Depth},
    route::GuestHop,
};

/// How long an ended sandbox can still tell its cause, and hold its idempotency key.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

impl Owner {
    pub async fn pause(&mut self, disk_only: bool) -> Result<Transition> {
        let changed = self.obey(Verb::Pause { disk_only }).await? != Step::Stay;
        Ok(Transition { sandbox: Some(self.sandbox()), changed })
    }

    pub async fn resume(&mut self, disk_only: bool, timeout: Option<Span>) -> Result<Transition> {
        let verb = Verb::Resume { disk_only };
        let changed = matches!(self.step(verb), Step::Wake { .. });
        if changed {
            self.wake(disk_only, timeout).await?;
        } else {
            self.obey(verb).await?;
            let wanted = Some(deadline(timeout));
            if time::system(wanted) > time::system(self.sandbox().deadline) {
                self.edit(|sandbox| sandbox.deadline = wanted).await?;
            }
        }
        Ok(Transition { sandbox: Some(self.sandbox()), changed })
    }

    pub async fn delete(&mut self) -> Result<()> {
        self.obey(Verb::Delete).await.map(drop)
    }

    pub async fn reach(&mut self) -> Result<GuestHop> {
        self.obey(Verb::Reach).await?;
        let (id, running) = (self.id.clone(), self.vm()?);
        Ok(GuestHop::new(id, running.guest.link().await?, running.departure.subscribe()))
    }

    pub async fn set_timeout(&mut self, timeout: Option<Span>) -> Result<Sandbox> {
        self.obey(Verb::UseVm).await?;
        let sandbox = self.edit(|sandbox| sandbox.deadline = Some(deadline(timeout))).await?;
        self.catch_up().await;
        Ok(sandbox)
    }

    pub async fn set_network(&mut self, network: Option<Network>) -> Result<Sandbox> {
        self.obey(Verb::UseState).await?;
        let policy = guest::policy(network.as_ref())?;
        let sandbox =
            self.edit(|sandbox| sandbox.network = Some(network.unwrap_or_default())).await?;
        if let Some(running) = &self.running {
            running.guest.set_policy(policy);
        }
        Ok(sandbox)
    }

    pub async fn set_paused_retention(&mut self, retention: Option<Span>) -> Result<Sandbox> {
        self.obey(Verb::UseState).await?;
        let paused = !self.is_running();
        self.edit(|sandbox| {
            sandbox.lifecycle.get_or_insert_default().paused_retention = retention;
            if paused {
                sandbox.deadline = retention_deadline(sandbox);
            }
        })
        .await
    }

    /// Captures and publishes. Unless it is node-local, the snapshot is still pending: storing it
    /// need not hold up this sandbox.
    pub async fn snapshot(&mut self, request: CreateSnapshotRequest) -> Result<SnapshotRecord> {
        let (id, parent_id) = (ids::snapshot(), self.record.snapshot_id.clone());
        let captured = self.capture(Depth::disk_only_if(request.disk_only)).await?;
        let snapshot = Snapshot {
            id: id.clone(),
            name: request.name,
            sandbox_id: self.id.clone(),
            parent_id,
            // A paused sandbox's layers are in storage already.
            node_local: request.node_local && self.is_running(),
            ..Snapshot::default()
        };
        let (tenant, defaults) = (self.record.tenant.clone(), self.record.defaults.clone());
        let head = captured.head.clone();
        let record = self.node.describe(snapshot, captured, tenant, defaults);
        self.save(|record| (record.head, record.snapshot_id) = (Some(head), id)).await?;
        self.node.catalog().publish(record.clone()).await?;
        Ok(record)
    }

    /// The sandbox's state as it is now. Save the new head before anything else names its layers.
    pub(super) async fn capture(&mut self, depth: Depth) -> Result<Captured> {
        // Writes that a paused sandbox had not synced are in its memory alone.
        let would_lose_writes =
            depth == Depth::DiskOnly && self.phase() == Phase::Paused { has_memory: true };
        self.obey(if would_lose_writes { Verb::UseVm } else { Verb::UseState }).await?;
        if let Some(running) = &mut self.running {
            return running.guest.capture(depth).await;
        }
        let head = self.record.head.clone().unwrap_or_default();
        Ok(Captured { manifest: head.clone(), head, ..Captured::default() })
    }

    /// Whether an owner has anything to do for a sandbox that has none.
    pub fn is_overdue(sandbox: &Sandbox) -> bool {
        sandbox.deadline.is_some_and(|deadline| time::until(deadline).is_zero())
            || is_forgotten(sandbox)
    }

    pub async fn tidy(&mut self) -> Result<()> {
        if is_forgotten(&self.sandbox()) { self.erase().await } else { Ok(()) }
    }

    pub(super) async fn edit(&mut self, change: impl FnOnce(&mut Sandbox)) -> Result<Sandbox> {
        self.save(|record| change(record.sandbox.get_or_insert_default())).await?;
        Ok(self.sandbox())
    }
}

fn is_forgotten(sandbox: &Sandbox) -> bool {
    let age = time::system(sandbox.stopped_at).elapsed().unwrap_or_default();
    sandbox.state() == SandboxState::Ended && age > REMEMBERED_FOR
}
