//! A sandbox's record and VM, and the things that happen to it unasked.

use std::{future::pending, time::Duration};

use coppice_proto::{
    Reason,
    internal::SandboxRecord,
    refusals, time,
    v1::{EndCause, Sandbox, SandboxState},
};
use coppice_records::{Guard, Revision, Transaction, keys};
use tokio::sync::watch;
use tonic::{Result, Status};

use super::phase::{Phase, Step, Verb, decide};
use crate::{Node, admission::Seat, guest::Guest, route::Departure};

/// Keeps a failing record store or disk from being retried in a tight loop.
const RETRY_AFTER: Duration = Duration::from_secs(1);
const LAST_TRIES: usize = 5;

pub struct Owner {
    pub(super) node: Node,
    pub(super) id: String,
    /// As last committed. Empty if there is none.
    pub(super) record: SandboxRecord,
    pub(super) revision: Option<Revision>,
    pub(super) running: Option<Running>,
}

pub(super) struct Running {
    pub guest: Guest,
    /// Tells the calls in flight why their guest went away.
    pub departure: watch::Sender<Option<Departure>>,
    pub _seat: Seat,
}

impl Owner {
    pub(super) fn load(node: Node, id: String) -> Result<Self> {
        let stored = node.records().get(&keys::sandbox(&id))?;
        let revision = stored.as_ref().map(|it| it.revision);
        let record = stored.map(|it| it.value).unwrap_or_default();
        let owner = Self { node, id, record, revision, running: None };
        if owner.phase() == Phase::Running && owner.record.node_id != owner.node.config.id {
            return Err(
                Reason::Unavailable.error(format!("sandbox {} runs on another node", owner.id))
            );
        }
        Ok(owner)
    }

    pub(super) fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub(super) fn sandbox(&self) -> Sandbox {
        self.record.sandbox.clone().unwrap_or_default()
    }

    pub(super) fn phase(&self) -> Phase {
        let Some(sandbox) = &self.record.sandbox else { return Phase::Ended(EndCause::Deleted) };
        match sandbox.state() {
            SandboxState::Running => Phase::Running,
            SandboxState::Paused => Phase::Paused { has_memory: !sandbox.disk_only },
            SandboxState::Ended | SandboxState::Unspecified => Phase::Ended(sandbox.end_cause()),
        }
    }

    pub(super) fn step(&self, verb: Verb) -> Step {
        let lifecycle = self.record.sandbox.as_ref().and_then(|it| it.lifecycle);
        decide(self.phase(), verb, lifecycle.unwrap_or_default())
    }

    /// Does what the state machine says.
    pub(super) async fn obey(&mut self, verb: Verb) -> Result<Step> {
        let step = self.step(verb);
        match step {
            Step::Stay => {}
            Step::Wake { disk_only } => self.wake(disk_only, None).await?,
            Step::Suspend { disk_only } => self.suspend(disk_only).await?,
            Step::End(cause) => self.end(cause).await?,
            Step::RefuseAsPaused => return Err(refusals::sandbox_paused(&self.id)),
            Step::RefuseAsEnded(cause) => return Err(refusals::sandbox_ended(&self.id, cause)),
        }
        Ok(step)
    }

    /// Waits until `catch_up` has something to do. Safe to cancel.
    pub(super) async fn due(&mut self) {
        let time_left = self.time_left();
        let Some(running) = &mut self.running else { return pending().await };
        tokio::select! {
            _ = running.guest.exited() => {}
            () = tokio::time::sleep(time_left.unwrap_or(Duration::MAX)) => {}
            () = self.node.stopping.cancelled() => {}
        }
    }

    /// Acts on a VM that is gone, a deadline that has passed, or a node that is stopping.
    pub(super) async fn catch_up(&mut self) {
        let exit = match &mut self.running {
            Some(running) => running.guest.exit().await,
            None => (self.phase() == Phase::Running).then_some(EndCause::Lost),
        };
        if let Some(cause) = exit {
            self.obey_unasked(Verb::Exited(cause)).await;
            self.release(Departure::Ended(cause)).await;
        }
        if self.time_left() == Some(Duration::ZERO) && !self.obey_unasked(Verb::Expire).await {
            // A guest can refuse to freeze its disk, but not to have its memory taken.
            let pausing = matches!(self.step(Verb::Expire), Step::Suspend { .. });
            if !(pausing && self.obey_unasked(Verb::Pause { disk_only: false }).await) {
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
        if self.node.stopping.is_cancelled() && self.is_running() {
            self.pause_for_good().await;
        }
    }

    /// Takes turns, or a full node's captures would overrun the disk server's backlog.
    async fn pause_for_good(&mut self) {
        let node = self.node.clone();
        for _ in 0..LAST_TRIES {
            let _turn = node.pace.turn().await;
            if self.obey_unasked(Verb::Pause { disk_only: false }).await {
                return;
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
        node.lost_in_stopping.lock().push(self.id.clone());
        self.release(Departure::Ended(EndCause::Lost)).await;
    }

    /// A request that failed because the VM ended under it should say so.
    pub(super) async fn explain(&mut self, error: Status) -> Status {
        let Some(running) = &mut self.running else { return error };
        let Some(cause) = running.guest.exit().await else { return error };
        self.catch_up().await;
        refusals::sandbox_ended(&self.id, cause)
    }

    async fn obey_unasked(&mut self, verb: Verb) -> bool {
        let Err(error) = self.obey(verb).await else { return true };
        tracing::error!(sandbox = %self.id, ?verb, "{}", error.message());
        false
    }

    fn time_left(&self) -> Option<Duration> {
        self.record.sandbox.as_ref()?.deadline.map(time::until)
    }

    /// Commits a change to the record, which is left as it was if that fails.
    pub(super) async fn save(&mut self, change: impl FnOnce(&mut SandboxRecord)) -> Result<()> {
        let mut record = self.record.clone();
        change(&mut record);
        self.revision = Some(self.commit(&record, None).await?.ok_or_else(|| self.overtaken())?);
        self.record = record;
        Ok(())
    }

    pub(super) async fn commit(
        &self,
        record: &SandboxRecord,
        also: Option<Guard>,
    ) -> Result<Option<Revision>> {
        let put = Transaction::new().when(self.guard()).put(&keys::sandbox(&self.id), record);
        self.node.records().commit(also.into_iter().fold(put, Transaction::when)).await
    }

    pub(super) async fn erase(&mut self) -> Result<()> {
        let removal = Transaction::new().when(self.guard()).remove(&keys::sandbox(&self.id));
        self.node.records().commit(removal).await?.ok_or_else(|| self.overtaken())?;
        (self.record, self.revision) = Default::default();
        Ok(())
    }

    /// Holds while nobody else has written the record.
    pub(super) fn guard(&self) -> Guard {
        Guard::at(&keys::sandbox(&self.id), self.revision)
    }

    pub(super) fn overtaken(&self) -> Status {
        Reason::Unavailable.error(format!("another node changed sandbox {}", self.id))
    }
}
