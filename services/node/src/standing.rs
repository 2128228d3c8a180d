//! The node's place in its cluster: its registration, and its reports to the scheduler.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use coppice_proto::{
    Reason,
    internal::{NodeStatus, scheduler_client::SchedulerClient},
};
use futures::{FutureExt, future::join_all};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic::Result;

use crate::Node;

const HEARTBEAT: Duration = Duration::from_secs(1);
const REPORT_DEADLINE: Duration = Duration::from_secs(2);
/// Changes that come faster than this share a report.
const BETWEEN_REPORTS: Duration = Duration::from_millis(5);
const REMEMBERED_SOURCES: usize = 64;
const REREAD_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Standing {
    /// Its registration lapsed, so others may have changed its sandboxes' records.
    fenced: AtomicBool,
    /// The snapshots lately started from, newest first.
    sources: Mutex<VecDeque<String>>,
}

impl Node {
    pub(crate) fn must_be_registered(&self) -> Result<()> {
        if self.standing.fenced.load(Ordering::Relaxed) {
            return Err(Reason::Unavailable.error("the node has lost touch with the records"));
        }
        Ok(())
    }

    /// The refusal sends a request back to the queue, and so to another node.
    pub(crate) fn must_take_work(&self) -> Result<()> {
        let ready = self.must_be_open().and_then(|()| self.must_be_registered());
        ready.map_err(|error| Reason::NoCapacity.error(error.message()))
    }

    pub(crate) fn note_source(&self, snapshot_id: &str) {
        let mut sources = self.standing.sources.lock();
        sources.retain(|id| id != snapshot_id);
        sources.push_front(snapshot_id.into());
        sources.truncate(REMEMBERED_SOURCES);
    }

    /// After each lapse, the node changes nothing until its sandboxes have obeyed the records. It
    /// does not wait for a busy owner, whose own writes are guarded.
    pub(crate) async fn keep_registered(self) {
        let mut sessions = self.membership.state();
        let mut _rereading = None;
        while sessions.changed().await.is_ok() {
            self.standing.fenced.store(true, Ordering::Relaxed);
            if sessions.borrow_and_update().is_some() {
                let mut task = AbortOnDropHandle::new(tokio::spawn(self.clone().obey_records()));
                let _ = timeout(REREAD_PATIENCE, &mut task).await;
                _rereading = Some(task);
                self.standing.fenced.store(false, Ordering::Relaxed);
            }
        }
    }

    async fn obey_records(self) {
        join_all(self.owners.ids().into_iter().map(|id| self.reread(id))).await;
    }

    async fn reread(&self, id: String) {
        while self.ask(&id, |owner| owner.reload().boxed()).await.is_err() {
            sleep(HEARTBEAT).await;
        }
    }

    /// The last report says that there is no room.
    pub(crate) async fn keep_reporting(self) {
        let (mut changes, mut failing) = (self.admission.changes(), false);
        loop {
            let last = self.stopping.is_cancelled();
            changes.mark_unchanged();
            let silence = |_| Reason::Unavailable.error("no answer");
            let outcome = timeout(REPORT_DEADLINE, self.report()).await.map_err(silence).flatten();
            if let (Err(error), false) = (&outcome, failing) {
                tracing::warn!("reporting to the scheduler: {}", error.message());
            }
            failing = outcome.is_err();
            if last {
                return;
            }
            sleep(BETWEEN_REPORTS).await;
            let patience = if failing { HEARTBEAT / 5 } else { HEARTBEAT };
            self.stopping.run_until_cancelled(timeout(patience, changes.changed())).await;
        }
    }

    async fn report(&self) -> Result<()> {
        let status = self.status()?;
        let claims = status.claimed_grants.len();
        SchedulerClient::new(self.config.scheduler.clone()).report(status).await?;
        self.admission.forget(claims);
        Ok(())
    }

    fn status(&self) -> Result<NodeStatus> {
        let (mut status, platform) = (self.admission.status()?, self.platform());
        let keeper = self.config.keeper_info.borrow();
        let info = status.info.get_or_insert_default();
        info.id = self.config.id.clone();
        info.hypervisor = platform.hypervisor.clone();
        info.hypervisor_version = platform.hypervisor_version.clone();
        info.hypervisor_reason = keeper.hypervisor_reason.clone();
        info.disk_front_end = keeper.disk_front_end.clone();
        if self.must_take_work().is_err() {
            (info.room, status.reserve) = (0, 0);
        }
        let bytes = |mib| f64::from(mib) * f64::from(1 << 20);
        metrics::gauge!("coppice_running_sandboxes").set(info.running_sandboxes);
        metrics::gauge!("coppice_node_room").set(info.room);
        metrics::gauge!("coppice_node_memory_bytes").set(bytes(info.memory_mib));
        metrics::gauge!("coppice_node_available_memory_bytes")
            .set(bytes(info.available_memory_mib));
        let cached_snapshots = self.standing.sources.lock().iter().cloned().collect();
        Ok(NodeStatus { platform: Some(platform), cached_snapshots, ..status })
    }
}
