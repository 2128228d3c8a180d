//! One thread writes. Transactions that arrive together share one sync, so a fork's hundred
//! records cost little more than one.

use std::{collections::HashSet, sync::Arc, thread};

use coppice_proto::{OrInternal, Reason};
use redb::{Database, ReadableTable, Table};
use tokio::sync::{broadcast, mpsc, oneshot};
use tonic::Result;

use super::{META, OWNERS, RECORDS};
use crate::{
    Revision, Transaction,
    store::{Entry, SessionId, Update, Write},
};

const QUEUE: usize = 1024;
/// How many syncs a watch may fall behind before it has to list again.
const BACKLOG: usize = 256;

pub enum Job {
    Commit(Transaction),
    /// The revision in its outcome is the session's id.
    OpenSession,
    CloseSession(SessionId),
}

type Outcome = Result<Option<Revision>>;

pub struct Writer {
    jobs: mpsc::Sender<(Job, oneshot::Sender<Outcome>)>,
    commits: broadcast::Sender<Arc<Update>>,
}

impl Writer {
    pub fn start(database: &Arc<Database>) -> Self {
        let (jobs, mut queue) = mpsc::channel(QUEUE);
        let writer = Self { jobs, commits: broadcast::Sender::new(BACKLOG) };
        // Weak, so that the file closes with the last `Records`.
        let (database, commits) = (Arc::downgrade(database), writer.commits.clone());
        thread::spawn(move || {
            let (mut arrived, mut sessions) = (Vec::new(), HashSet::new());
            while queue.blocking_recv_many(&mut arrived, QUEUE) > 0 {
                let Some(database) = database.upgrade() else { return };
                let (jobs, replies): (Vec<_>, Vec<_>) = arrived.drain(..).unzip();
                let written = write(&database, &mut sessions, jobs).or_internal("writing records");
                drop(database);
                let outcomes = match written {
                    Ok((outcomes, update)) => {
                        let _ = commits.send(Arc::new(update));
                        outcomes
                    }
                    Err(error) => vec![Err(error); replies.len()],
                };
                for (reply, outcome) in replies.into_iter().zip(outcomes) {
                    let _ = reply.send(outcome);
                }
            }
        });
        writer
    }

    pub async fn run(&self, job: Job) -> Outcome {
        let (reply, outcome) = oneshot::channel();
        self.jobs.send((job, reply)).await.or_internal("writing records")?;
        outcome.await.or_internal("writing records")?
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Arc<Update>> {
        self.commits.subscribe()
    }
}

fn write(
    database: &Database,
    sessions: &mut HashSet<SessionId>,
    jobs: Vec<Job>,
) -> Result<(Vec<Outcome>, Update), redb::Error> {
    let writing = database.begin_write()?;
    let mut meta = writing.open_table(META)?;
    let revision = meta.get("revision")?.map_or(0, |last| last.value());
    let mut batch = Batch {
        records: writing.open_table(RECORDS)?,
        owners: writing.open_table(OWNERS)?,
        sessions,
        update: Update { revision, complete: false, entries: Vec::new() },
    };
    let outcomes = jobs.into_iter().map(|job| batch.run(job)).collect::<Result<_, _>>()?;
    let update = batch.finish();
    meta.insert("revision", update.revision)?;
    drop(meta);
    writing.commit()?;
    Ok((outcomes, update))
}

struct Batch<'a> {
    records: Table<'a, &'static str, (Revision, &'static [u8])>,
    owners: Table<'a, &'static str, SessionId>,
    sessions: &'a mut HashSet<SessionId>,
    update: Update,
}

impl Batch<'_> {
    fn finish(self) -> Update {
        self.update
    }

    fn run(&mut self, job: Job) -> Result<Outcome, redb::Error> {
        self.update.revision += 1;
        match job {
            Job::Commit(transaction) => self.apply(&transaction),
            Job::OpenSession => {
                self.sessions.insert(self.update.revision);
                Ok(Ok(Some(self.update.revision)))
            }
            Job::CloseSession(session) => {
                self.sessions.remove(&session);
                let mut removal = Transaction::new();
                for row in self.owners.iter()? {
                    let (key, owner) = row?;
                    if owner.value() == session {
                        removal = removal.write(key.value(), Write::Remove);
                    }
                }
                self.apply(&removal)
            }
        }
    }

    fn apply(&mut self, transaction: &Transaction) -> Result<Outcome, redb::Error> {
        for guard in transaction.guards() {
            if !guard.holds(self.records.get(guard.key.as_str())?.map(|row| row.value().0)) {
                return Ok(Ok(None));
            }
        }
        let is_late = |write: &Write| match write {
            Write::Put(_, Some(session)) => !self.sessions.contains(session),
            _ => false,
        };
        if transaction.writes().values().any(is_late) {
            return Ok(Err(Reason::Unavailable.error("the session has ended")));
        }
        let revision = self.update.revision;
        for (key, write) in transaction.writes() {
            match write {
                Write::Put(_, Some(session)) => self.owners.insert(key.as_str(), session)?,
                _ => self.owners.remove(key.as_str())?,
            };
            let entry = match write {
                Write::Put(value, _) => {
                    self.records.insert(key.as_str(), (revision, value.as_slice()))?;
                    Some(Entry { value: value.clone(), revision })
                }
                Write::Remove => self.records.remove(key.as_str()).map(|_| None)?,
            };
            self.update.entries.push((key.clone(), entry));
        }
        Ok(Ok(Some(revision)))
    }
}
