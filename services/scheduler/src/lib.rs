//! Placement, the admission queue, quotas and trainers' leases. One scheduler leads. All that it
//! knows comes from the records and from reports, so a standby takes over with nothing handed to it.

mod admission;
mod janitor;
mod leases;
mod mirrors;
mod queue;
mod service;

use std::sync::Arc;

use coppice_peers::{Candidate, Peers, Term};
use coppice_proto::internal::{Registration, scheduler_server::SchedulerServer};
use coppice_records::Records;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::{JoinHandle, JoinSet},
};
use tokio_util::sync::CancellationToken;
use tonic::{Result, service::Routes};

use admission::Admission;
use janitor::Janitor;
use leases::Leases;
use mirrors::Mirrors;

/// Dropping it stops it too, without waiting.
pub struct Scheduler {
    leader: watch::Receiver<Option<Arc<Leader>>>,
    stopping: CancellationToken,
    campaign: Mutex<Option<JoinHandle<()>>>,
}

/// What lasts for one term.
struct Leader {
    admission: Arc<Admission>,
    leases: Arc<Leases>,
    janitor: Janitor,
}

struct Campaign {
    records: Records,
    peers: Peers,
    mirrors: Mirrors,
    leader: watch::Sender<Option<Arc<Leader>>>,
    stopping: CancellationToken,
}

/// Starts as a standby, and leads whenever no other scheduler does.
pub async fn start(records: Records, peers: Peers, me: Registration) -> Result<Scheduler> {
    let (mirrors, candidate) = (Mirrors::new(&records).await?, Candidate::new(&records, me).await?);
    let ((sender, leader), stopping) = (watch::channel(None), CancellationToken::new());
    let campaign = Campaign { records, peers, mirrors, leader: sender, stopping: stopping.clone() };
    Ok(Scheduler { leader, stopping, campaign: Some(tokio::spawn(campaign.run(candidate))).into() })
}

impl Scheduler {
    pub fn routes(&self) -> Routes {
        Routes::new(SchedulerServer::new(service::Service(self.leader.clone())))
    }

    /// If it leads, a standby takes over at once.
    pub async fn stop(&self) {
        self.stopping.cancel();
        let campaign = self.campaign.lock().take();
        if let Some(campaign) = campaign {
            let _ = campaign.await;
        }
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.stopping.cancel();
    }
}

impl Campaign {
    async fn run(self, mut candidate: Candidate) {
        let leading = metrics::gauge!("coppice_scheduler_leader");
        leading.set(0);
        while let Some(term) = self.stopping.run_until_cancelled(candidate.win()).await {
            tracing::info!("this scheduler leads");
            leading.set(1);
            self.lead(&term).await;
            leading.set(0);
            metrics::gauge!("coppice_leases").set(0);
            tracing::info!("this scheduler no longer leads");
        }
        candidate.withdraw().await;
    }

    async fn lead(&self, term: &Term<'_>) {
        let Self { records, peers, mirrors, .. } = self;
        let admission = Arc::new(Admission::new(mirrors));
        let leases = Arc::new(Leases::new(records.clone(), mirrors.leases.clone(), term.guard()));
        let (janitor, chores) = Janitor::new(records.clone(), peers.clone(), mirrors.clone());
        let mut tasks = JoinSet::new();
        tasks.spawn(admission.clone().run());
        tasks.spawn(chores);
        let leader = Leader { admission: admission.clone(), leases, janitor };
        self.leader.send_replace(Some(Arc::new(leader)));
        tokio::select! {
            () = term.over() => {}
            () = self.stopping.cancelled() => {}
            // Only by a panic. The next term starts afresh.
            _ = tasks.join_next() => {}
        }
        self.leader.send_replace(None);
        tasks.shutdown().await;
        admission.close();
    }
}
