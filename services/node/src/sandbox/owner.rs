//! A sandbox's record and VM, and the things that happen to it unasked.

use std::{future::pending, time::Duration};

use coppice_proto::{
    internal::SandboxRecord,
    refusals, time,
    v1::{EndCause, Sandbox, SandboxState},
};
use coppice_records::Revision;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tonic::{Result, Status};

use super::{
    idleness::Idleness,
    phase::{Phase, Step, Verb, decide},
};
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
    /// Why its VM went, until the record says so too.
    exit: Option<EndCause>,
    /// What failed unasked is not tried again before this.
    retry_at: Instant,
}

pub(super) struct Running {
    pub guest: Guest,
    /// Tells the calls in flight why their guest went away.
    pub departure: watch::Sender<Option<Departure>>,
    pub idleness: Idleness,
    pub captured_at: Instant,
    /// How many more background captures it may have.
    pub guesses_left: u8,
    _seat: Seat,
}

impl Running {
    pub fn new(guest: Guest, seat: Seat) -> Self {
        Self {
            guest,
            departure: watch::Sender::new(None),
            idleness: Idleness::new(),
            captured_at: Instant::now(),
            guesses_left: 0,
            _seat: seat,
        }
    }
}

impl Owner {
    /// It knows of no record yet.
    pub(super) fn new(node: Node, id: String) -> Self {
        let (record, retry_at) = (SandboxRecord::default(), Instant::now());
        Self { node, id, record, revision: None, running: None, exit: None, retry_at }
    }

    /// It has a VM, or has yet to record that the VM is gone.
    pub(super) fn is_needed(&self) -> bool {
        self.is_running() || (self.phase() == Phase::Running && !self.node.stopping.is_cancelled())
    }

    pub(super) fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub(super) fn sandbox(&self) -> Sandbox {
        self.record.sandbox.clone().unwrap_or_default()
    }

    pub(super) fn unless_ended(&self) -> Result<Sandbox> {
        match self.phase() {
            Phase::Ended(cause) => Err(refusals::sandbox_ended(&self.id, cause)),
            _ => Ok(self.sandbox()),
        }
    }

    pub(super) fn phase(&self) -> Phase {
        let Some(sandbox) = &self.record.sandbox else { return Phase::Ended(EndCause::Deleted) };
        match sandbox.state() {
            SandboxState::Running if self.record.node_id == self.node.config.id => Phase::Running,
            SandboxState::Running => Phase::Elsewhere,
            SandboxState::Paused if sandbox.asleep => Phase::Asleep,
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
            Step::Wake { disk_only } => {
                self.wake(disk_only, None, self.node.admission.claim(None)).await?;
            }
            Step::Suspend { disk_only } => self.suspend(disk_only, false).await?,
            Step::Sleep => self.suspend(false, true).await?,
            Step::Rest => self.rest().await?,
            Step::End(cause) => self.end(cause).await?,
            Step::RefuseAsPaused => return Err(refusals::sandbox_paused(&self.id)),
            Step::RefuseAsElsewhere => return Err(self.overtaken()),
            Step::RefuseAsEnded(cause) => return Err(refusals::sandbox_ended(&self.id, cause)),
        }
        Ok(step)
    }

    pub(super) fn vm(&mut self) -> Result<&mut Running> {
        let gone = || refusals::sandbox_ended(&self.id, self.exit.unwrap_or(EndCause::Lost));
        self.running.as_mut().ok_or_else(gone)
    }

    /// Waits until `catch_up` has something to do. Safe to cancel.
    pub(super) async fn due(&mut self) {
        let (time_left, idle_period) = (self.time_left(), self.idle_period());
        let Some(running) = &mut self.running else { return sleep_until(self.retry_at).await };
        let deadline = time_left.map(|left| (Instant::now() + left).max(self.retry_at));
        let idle = idle_period.map(|period| running.idleness.earliest(period));
        let capture = running.background_capture_at();
        let alarm = async {
            match deadline.into_iter().chain(idle).chain(capture).min() {
                Some(at) => sleep_until(at).await,
                None => pending().await,
            }
        };
        tokio::select! {
            _ = running.guest.machine.exited() => {}
            () = alarm => {}
            () = self.node.stopping.cancelled() => {}
        }
    }

    /// Acts on a VM that is gone, a deadline that has passed, idleness, or a node that is stopping.
    pub(super) async fn catch_up(&mut self) {
        if let Some(cause) = self.running.as_ref().and_then(|it| it.guest.machine.exit()) {
            (self.exit, self.retry_at) = (Some(cause), Instant::now());
            self.obey_unasked(Verb::Exited(cause)).await;
            self.release(Departure::Ended(cause)).await;
        }
        if self.retry_at <= Instant::now() {
            if self.is_needed() && !self.is_running() {
                self.obey_unasked(Verb::Exited(self.exit.unwrap_or(EndCause::Lost))).await;
            } else if self.phase() != Phase::Elsewhere && self.is_overdue() {
                self.expire().await;
            }
        }
        if let Some((period, running)) = self.idle_period().zip(self.running.as_mut())
            && running.idleness.has_idled(period, &mut running.guest).await
        {
            self.obey_unasked(Verb::Sleep).await;
        }
        if let Some(running) = &mut self.running {
            running.capture_if_idle().await;
        }
        if self.node.stopping.is_cancelled() && self.is_running() {
            self.sleep_for_good().await;
        }
    }

    async fn expire(&mut self) {
        // A guest can refuse to freeze its disk, but not to have its memory taken.
        if !self.obey_unasked(Verb::Expire).await
            && self.step(Verb::Expire) == (Step::Suspend { disk_only: true })
        {
            self.obey_unasked(Verb::Pause { disk_only: false }).await;
        }
    }

    /// Takes turns, or a full node's captures would overrun the disk server's backlog.
    async fn sleep_for_good(&mut self) {
        let node = self.node.clone();
        for _ in 0..LAST_TRIES {
            let _turn = node.pace.turn_to_store().await;
            if self.obey_unasked(Verb::Sleep).await {
                return;
            }
            sleep(RETRY_AFTER).await;
        }
        // The keeper holds its VM for the next start.
        node.left_running.lock().push(self.id.clone());
        self.running.take().inspect(|it| _ = it.departure.send_replace(Some(Departure::Asleep)));
    }

    /// A request that failed because the VM ended under it should say so.
    pub(super) async fn explain(&mut self, error: Status) -> Status {
        let Some(running) = &mut self.running else { return error };
        let Some(cause) = running.guest.machine.exit_now().await else { return error };
        self.catch_up().await;
        refusals::sandbox_ended(&self.id, cause)
    }

    async fn obey_unasked(&mut self, verb: Verb) -> bool {
        let Err(error) = self.obey(verb).await else { return true };
        tracing::error!(sandbox = %self.id, ?verb, "{}", error.message());
        self.retry_at = Instant::now() + RETRY_AFTER;
        false
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.time_left() == Some(Duration::ZERO)
    }

    fn time_left(&self) -> Option<Duration> {
        self.record.sandbox.as_ref()?.deadline.map(time::until)
    }

    fn idle_period(&self) -> Option<Duration> {
        self.record.sandbox.as_ref()?.lifecycle?.idle_pause.map(time::duration)
    }
}
