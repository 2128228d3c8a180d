//! The steps between phases. Each one either completes or leaves the sandbox as it was.

use std::time::Duration;

use coppice_proto::{
    internal::{Manifest, SandboxRecord},
    time::{self, Span, Timestamp},
    v1::{EndCause, EventKind, Sandbox, SandboxState},
};
use coppice_records::{Guard, Transaction, keys};
use tonic::Result;

use super::{
    owner::{Owner, Running},
    phase::Phase,
};
use crate::{
    admission::{Claim, Seat},
    guest::{self, Captured, Depth, Guest, Identity},
    pace::{Turn, briefly},
    route::Departure,
    slots::count_pool_use,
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
    pub(super) async fn wake(
        &mut self,
        disk_only: bool,
        timeout: Option<Span>,
        claim: Claim,
    ) -> Result<()> {
        let seat = self.seat(claim)?;
        let head = self.record.head.clone().unwrap_or_default();
        let head = if disk_only { head.without_memory() } else { head };
        let guest = self.bring_up(&self.record, &head, None).await?;
        let start = self.starting(head, timeout);
        let saved = self.save(Some(EventKind::Resumed), start).await;
        self.running = Some(Running::new(guest.keep_if(saved).await?, seat));
        Ok(())
    }

    pub(super) fn seat(&self, claim: Claim) -> Result<Seat> {
        self.node.must_take_work()?;
        let resources = self.record.sandbox.as_ref().and_then(|it| it.resources);
        self.node.admission.admit(&claim, &self.record.tenant, resources.unwrap_or_default())
    }

    /// The change to the record that begins a new epoch here.
    pub(super) fn starting(
        &self,
        head: Manifest,
        timeout: Option<Span>,
    ) -> impl FnOnce(&mut SandboxRecord) + use<> {
        let node_id = self.node.config.id.clone();
        let was_paused = matches!(self.phase(), Phase::Paused { .. });
        move |record| {
            (record.node_id, record.head) = (node_id, Some(head));
            record.epoch += 1;
            let sandbox = record.sandbox.get_or_insert_default();
            sandbox.set_state(SandboxState::Running);
            (sandbox.disk_only, sandbox.asleep) = (false, false);
            sandbox.started_at = Some(time::now());
            if was_paused || timeout.is_some() {
                sandbox.deadline = Some(deadline(timeout));
            }
        }
    }

    /// A guest that can run a command, for the epoch after the record's.
    pub(super) async fn bring_up(
        &self,
        record: &SandboxRecord,
        head: &Manifest,
        booted_copy: Option<&str>,
    ) -> Result<Guest> {
        let (mut guest, turn) = self.restore(record, record.epoch + 1, head, booted_copy).await?;
        let greeting = guest.handshake(Identity::of(record, booted_copy.is_some()));
        let greeted = briefly(turn, greeting).await;
        guest.keep_if(greeted).await
    }

    /// A VM that outlives this service, and lacks only its handshake. `booted_copy` names the booted
    /// template that `head` belongs to, of which a guest may be waiting.
    pub(super) async fn restore(
        &self,
        record: &SandboxRecord,
        epoch: u64,
        head: &Manifest,
        booted_copy: Option<&str>,
    ) -> Result<(Guest, Turn<'_>)> {
        let policy = guest::policy(record.sandbox.as_ref().and_then(|it| it.network.as_ref()))?;
        // Before the pool's filler hears that a guest was taken.
        let light = self.node.pace.turn_at_once();
        let warm = booted_copy.map(|id| self.node.take_warm_guest(id));
        warm.as_ref().inspect(|guest| count_pool_use("guests", guest.is_some()));
        let (mut guest, turn) = match warm.flatten() {
            Some(guest) => {
                guest.set_policy(policy);
                (guest, light)
            }
            None => {
                drop(light);
                let turn = self.node.pace.turn().await;
                (Guest::start_online(&self.node, head, policy).await?, turn)
            }
        };
        let assigned = guest.machine.assign(&self.id, epoch).await;
        Ok((guest.keep_if(assigned).await?, turn))
    }

    pub(super) async fn suspend(&mut self, disk_only: bool, asleep: bool) -> Result<()> {
        self.node.must_be_registered()?;
        let depth = Depth::disk_only_if(disk_only);
        if let Err(error) = self.store(depth, asleep).await {
            self.run_on(depth).await;
            return Err(error);
        }
        self.release(if asleep { Departure::Asleep } else { Departure::Paused }).await;
        Ok(())
    }

    async fn store(&mut self, depth: Depth, asleep: bool) -> Result<()> {
        let Captured { manifest, head, .. } = self.vm()?.guest.stop_and_capture(depth).await?;
        // Collection would take a stored layer that no record names.
        self.save(None, |record| record.head = Some(head)).await?;
        self.node.upload(&manifest).await?;
        self.save(Some(EventKind::Paused), |record| {
            record.head = Some(manifest);
            let sandbox = record.sandbox.get_or_insert_default();
            sandbox.set_state(SandboxState::Paused);
            (sandbox.disk_only, sandbox.asleep) = (depth == Depth::DiskOnly, asleep);
            sandbox.stopped_at = Some(time::now());
            if !asleep {
                sandbox.deadline = retention_deadline(sandbox);
            }
        })
        .await
    }

    /// Lets a stopped guest go on after a transition failed.
    pub(super) async fn run_on(&mut self, depth: Depth) {
        if let Some(running) = &mut self.running
            && let Err(error) = running.guest.run_on(depth).await
        {
            tracing::error!(sandbox = %self.id, "it stays stopped: {}", error.message());
        }
    }

    pub(super) async fn rest(&mut self) -> Result<()> {
        let rest = |it: &mut Sandbox| (it.asleep, it.deadline) = (false, retention_deadline(it));
        self.edit(rest).await.map(drop)
    }

    pub(super) async fn end(&mut self, cause: EndCause) -> Result<()> {
        // A registered node ends its own sandboxes. One that is not will reread their records.
        let host = self.record.node_id.clone();
        let conditions = match self.phase() {
            Phase::Elsewhere => Transaction::new().when(Guard::at(&keys::node(&host), None)),
            _ => Transaction::new(),
        };
        let event = self.unless_ended().is_ok().then_some(EventKind::Ended);
        let saved = self.save_with(conditions, event, |record| {
            (record.head, record.defaults) = (None, None);
            let sandbox = record.sandbox.get_or_insert_default();
            sandbox.set_state(SandboxState::Ended);
            sandbox.set_end_cause(cause);
            (sandbox.stopped_at, sandbox.deadline) = (Some(time::now()), None);
            sandbox.asleep = false;
        });
        if !saved.await? {
            return Err(self.overtaken());
        }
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
}
