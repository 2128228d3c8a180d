//! The steps between phases. Each one either completes or leaves the sandbox as it was.

use std::time::Duration;

use coppice_proto::{
    OrInternal,
    internal::{Manifest, SandboxRecord},
    time::{self, Span, Timestamp},
    v1::{EndCause, Sandbox, SandboxState},
};
use tokio::sync::watch;
use tonic::Result;

use super::owner::{Owner, Running};
use crate::{
    guest::{self, Captured, Depth, Guest, Identity},
    route::Departure,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);

pub fn deadline(timeout: Option<Span>) -> Timestamp {
    time::after(timeout.map_or(DEFAULT_TIMEOUT, time::duration))
}

pub fn retention_deadline(sandbox: &Sandbox) -> Option<Timestamp> {
    sandbox.lifecycle?.paused_retention.map(time::duration).map(time::after)
}

impl Owner {
    /// The record changes last. Until then the stored state is safe, whatever fails.
    pub(super) async fn wake(&mut self, disk_only: bool, timeout: Option<Span>) -> Result<()> {
        let head = self.record.head.clone().unwrap_or_default();
        let head = if disk_only { head.without_memory() } else { head };
        self.running = Some(self.bring_up(&self.record, &head, None).await?);

        let node_id = self.node.config.id.clone();
        let saved = self.save(|record| {
            (record.node_id, record.head) = (node_id, Some(head));
            record.epoch += 1;
            let sandbox = record.sandbox.get_or_insert_default();
            sandbox.set_state(SandboxState::Running);
            sandbox.disk_only = false;
            (sandbox.started_at, sandbox.deadline) = (Some(time::now()), Some(deadline(timeout)));
        });
        let saved = saved.await;
        if saved.is_err() {
            self.release(Departure::Paused).await;
        }
        saved
    }

    /// Gives the sandbox a guest that can run a command. `booted_copy` names the booted template
    /// that `head` belongs to, of which a guest may be waiting.
    pub(super) async fn bring_up(
        &self,
        record: &SandboxRecord,
        head: &Manifest,
        booted_copy: Option<&str>,
    ) -> Result<Running> {
        let sandbox = record.sandbox.clone().unwrap_or_default();
        let policy = guest::policy(sandbox.network.as_ref())?;
        let seat = self.node.admission.admit()?;
        let (mut guest, _turn) = match booted_copy.and_then(|id| self.node.take_warm_guest(id)) {
            Some(guest) => {
                guest.set_policy(policy);
                (guest, None)
            }
            None => {
                let turn = self.node.pace.turn().await;
                (Guest::start_online(&self.node, head, policy).await?, Some(turn))
            }
        };
        let identity = Identity {
            sandbox_id: sandbox.id,
            template: sandbox.template,
            defaults: record.defaults.clone(),
            forget_commands: booted_copy.is_some(),
        };
        let greeted = guest.handshake(identity).await;
        let guest = guest.keep_if(greeted).await?;
        Ok(Running { guest, departure: watch::Sender::new(None), _seat: seat })
    }

    pub(super) async fn suspend(&mut self, disk_only: bool) -> Result<()> {
        let depth = Depth::disk_only_if(disk_only);
        if let Err(error) = self.store(depth).await {
            if let Err(error) = self.vm()?.guest.run_on(depth).await {
                tracing::error!(sandbox = %self.id, "after a failed pause: {}", error.message());
            }
            return Err(error);
        }
        self.release(Departure::Paused).await;
        Ok(())
    }

    async fn store(&mut self, depth: Depth) -> Result<()> {
        let Captured { manifest, head, .. } = self.vm()?.guest.stop_and_capture(depth).await?;
        // Collection would take a stored layer that no record names.
        self.save(|record| record.head = Some(head)).await?;
        self.node.upload(&manifest).await?;
        self.save(|record| {
            record.head = Some(manifest);
            let sandbox = record.sandbox.get_or_insert_default();
            sandbox.set_state(SandboxState::Paused);
            sandbox.disk_only = depth == Depth::DiskOnly;
            (sandbox.stopped_at, sandbox.deadline) =
                (Some(time::now()), retention_deadline(sandbox));
        })
        .await
    }

    pub(super) async fn end(&mut self, cause: EndCause) -> Result<()> {
        self.save(|record| {
            (record.head, record.defaults) = (None, None);
            let sandbox = record.sandbox.get_or_insert_default();
            sandbox.set_state(SandboxState::Ended);
            sandbox.set_end_cause(cause);
            (sandbox.stopped_at, sandbox.deadline) = (Some(time::now()), None);
        })
        .await?;
        if cause != EndCause::Deleted {
            tracing::info!(sandbox = %self.id, ?cause, "ended");
        }
        self.release(Departure::Ended(cause)).await;
        Ok(())
    }

    /// Destroys the VM, if there is one.
    pub(super) async fn release(&mut self, why: Departure) {
        if let Some(running) = self.running.take() {
            running.departure.send_replace(Some(why));
            running.guest.destroy().await;
        }
    }

    pub(super) fn vm(&mut self) -> Result<&mut Running> {
        self.running.as_mut().ok_or("it has no VM").or_internal("using a sandbox")
    }
}
