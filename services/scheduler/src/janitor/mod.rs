//! Sees to the records that no running sandbox's owner does: deadlines of paused sandboxes, old
//! tombstones, what an ended lease owned, and captures that were left behind. All of it follows
//! from the records, so a new leader carries on where the last one stopped.

mod agenda;
mod chore;

use std::{collections::HashMap, time::Duration};

use coppice_peers::Peers;
use coppice_proto::{
    Reason,
    internal::{SandboxRecord, SnapshotRecord},
};
use coppice_records::{Change, Records};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until, timeout},
};
use tonic::Result;

use crate::mirrors::Mirrors;
use agenda::Agenda;
use chore::{Anchor, Chore, Subject};

const CHORES_AT_ONCE: usize = 64;
const CHORE_TIMEOUT: Duration = Duration::from_secs(30);
const CLEARED_WITHIN: Duration = Duration::from_secs(300);

type Inquiry = (String, oneshot::Sender<()>);

pub struct Janitor {
    mirrors: Mirrors,
    inquiries: mpsc::Sender<Inquiry>,
}

impl Janitor {
    /// The future does the work.
    pub fn new(
        records: Records,
        peers: Peers,
        mirrors: Mirrors,
    ) -> (Self, impl Future<Output = ()>) {
        let (inquiries, asked) = mpsc::channel(CHORES_AT_ONCE);
        let worker = Worker { mirrors: mirrors.clone(), agenda: Agenda::default() };
        (Self { mirrors, inquiries }, worker.run(records, peers, asked))
    }

    /// Returns once nothing names a lease that has ended.
    pub async fn cleared(&self, lease_id: &str) -> Result<()> {
        let cleared = async {
            let Mirrors { sandboxes, snapshots, .. } = &self.mirrors;
            tokio::try_join!(sandboxes.caught_up(), snapshots.caught_up()).ok()?;
            let (answer, answered) = oneshot::channel();
            self.inquiries.send((lease_id.into(), answer)).await.ok()?;
            answered.await.ok()
        };
        let unfinished = "the lease has ended, and what it owned is still being deleted";
        let cleared = timeout(CLEARED_WITHIN, cleared).await.ok().flatten();
        cleared.ok_or_else(|| Reason::Unavailable.error(unfinished))
    }
}

struct Worker {
    mirrors: Mirrors,
    agenda: Agenda,
}

impl Worker {
    async fn run(mut self, records: Records, peers: Peers, mut asked: mpsc::Receiver<Inquiry>) {
        let Mirrors { sandboxes, snapshots, leases, nodes, .. } = &self.mirrors;
        let (mut sandboxes, mut snapshots) = (sandboxes.changes(), snapshots.changes());
        let (mut leases, mut nodes) = (leases.changes(), nodes.changes());
        let (mut running, mut inquiries) = (FuturesUnordered::new(), HashMap::new());
        loop {
            let due = self.agenda.next_due().filter(|_| running.len() < CHORES_AT_ONCE);
            tokio::select! {
                change = sandboxes.next() => self.review_sandboxes(change),
                change = snapshots.next() => self.review_snapshots(change),
                change = leases.next() => self.review_dependents(&change, Anchor::Lease),
                change = nodes.next() => self.review_dependents(&change, Anchor::Node),
                Some((lease, answer)) = asked.recv() => {
                    // The agenda must know all that the mirrors did when it was asked.
                    while let Some(change) = sandboxes.try_next() {
                        self.review_sandboxes(change);
                    }
                    while let Some(change) = snapshots.try_next() {
                        self.review_snapshots(change);
                    }
                    inquiries.insert(Anchor::Lease(lease), answer);
                }
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    let next = self.agenda.start_next();
                    running.extend(next.map(|(it, chore)| attempt(it, chore, &records, &peers)));
                }
                Some(subject) = running.next() => {
                    let review = Subject::review(&subject, &self.mirrors);
                    self.agenda.finish(subject, review);
                }
            }
            let is_over = |lease: &Anchor, answer: &mut oneshot::Sender<()>| {
                answer.is_closed() || self.agenda.dependents(lease).is_none()
            };
            inquiries.extract_if(is_over).for_each(|(_, answer)| answer.send(()).unwrap_or(()));
        }
    }

    fn review_sandboxes(&mut self, change: Change<SandboxRecord>) {
        self.review_records(change, |record| Subject::Sandbox(record.id().into()));
    }

    fn review_snapshots(&mut self, change: Change<SnapshotRecord>) {
        self.review_dependents(&change, Anchor::Source);
        self.review_records(change, |record| Subject::Snapshot(record.id().into()));
    }

    fn review_records<T>(&mut self, change: Change<T>, subject_of: impl Fn(&T) -> Subject) {
        let (mut subjects, records) = match change {
            Change::StartOver(all) => (self.agenda.subjects(), all),
            Change::Record { old, new, .. } => (Vec::new(), Vec::from_iter(new.or(old))),
        };
        subjects.extend(records.iter().map(|stored| subject_of(&stored.value)));
        self.review(subjects);
    }

    fn review_dependents<T>(&mut self, change: &Change<T>, anchor: fn(String) -> Anchor) {
        let subjects = match change {
            Change::StartOver(_) => self.agenda.subjects(),
            Change::Record { old: Some(_), new: Some(_), .. } => return,
            Change::Record { key, .. } => {
                let anchor = anchor(key.rsplit('/').next().unwrap_or_default().into());
                self.agenda.dependents(&anchor).into_iter().flatten().cloned().collect()
            }
        };
        self.review(subjects);
    }

    fn review(&mut self, subjects: Vec<Subject>) {
        for subject in subjects {
            let review = subject.review(&self.mirrors);
            self.agenda.note(subject, review);
        }
    }
}

async fn attempt(subject: Subject, chore: Chore, records: &Records, peers: &Peers) -> Subject {
    let name = chore.name();
    let done = timeout(CHORE_TIMEOUT, chore.run(records, peers)).await;
    let outcome = match done.unwrap_or_else(|_| Err(Reason::Unavailable.error("it timed out"))) {
        Ok(()) => "done",
        Err(error) => {
            tracing::debug!(?subject, chore = name, error = error.message(), "a chore failed");
            "failed"
        }
    };
    metrics::counter!("coppice_janitor_chores_total", "chore" => name, "outcome" => outcome)
        .increment(1);
    subject
}
