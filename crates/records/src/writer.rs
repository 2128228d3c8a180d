//! One thread writes. Transactions that arrive together share one sync, so a fork's hundred
//! records cost little more than one.

use std::{sync::Arc, thread};

use coppice_proto::Reason;
use redb::{Database, ReadableTable, Table};
use tokio::sync::{mpsc, oneshot};

use crate::{META, RECORDS, Revision, Transaction};

const QUEUE: usize = 1024;

pub type Job = (Transaction, oneshot::Sender<tonic::Result<Option<Revision>>>);

pub fn start(database: &Arc<Database>) -> mpsc::Sender<Job> {
    let (sender, mut jobs) = mpsc::channel::<Job>(QUEUE);
    // Weak, so that the file closes with the last `Records`.
    let database = Arc::downgrade(database);
    thread::spawn(move || {
        let mut batch = Vec::new();
        while jobs.blocking_recv_many(&mut batch, QUEUE) > 0 {
            let Some(database) = database.upgrade() else { return };
            let outcomes = commit(&database, &batch)
                .map_err(|error| Reason::Internal.error(format!("writing records: {error}")));
            drop(database);
            for (index, (_, reply)) in batch.drain(..).enumerate() {
                let _ = reply.send(outcomes.as_ref().map(|all| all[index]).map_err(Clone::clone));
            }
        }
    });
    sender
}

fn commit(database: &Database, batch: &[Job]) -> Result<Vec<Option<Revision>>, redb::Error> {
    let writing = database.begin_write()?;
    let (mut meta, mut records) = (writing.open_table(META)?, writing.open_table(RECORDS)?);
    let mut revision = meta.get("revision")?.map_or(0, |last| last.value());
    let mut outcomes = Vec::with_capacity(batch.len());
    for (transaction, _) in batch {
        revision += 1;
        outcomes.push(apply(&mut records, transaction, revision)?.then_some(revision));
    }
    meta.insert("revision", revision)?;
    drop((meta, records));
    writing.commit()?;
    Ok(outcomes)
}

fn apply(
    records: &mut Table<&str, (Revision, &[u8])>,
    transaction: &Transaction,
    revision: Revision,
) -> Result<bool, redb::Error> {
    for guard in &transaction.guards {
        if !guard.holds(records.get(guard.key.as_str())?.map(|entry| entry.value().0)) {
            return Ok(false);
        }
    }
    for (key, value) in &transaction.writes {
        match value {
            Some(value) => records.insert(key.as_str(), (revision, value.as_slice()))?,
            None => records.remove(key.as_str())?,
        };
    }
    Ok(true)
}
