//! The transactional record store, embedded. Its model is etcd's: every commit has a revision, and
//! a transaction applies only if its guards hold.

pub mod keys;
mod transaction;
mod writer;

use std::{path::Path, sync::Arc};

use coppice_proto::{OrInternal, Reason};
use prost::Message;
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};
use tokio::sync::{mpsc, oneshot};

pub use keys::Key;
pub use transaction::{Guard, Transaction};

pub type Revision = u64;

const FORMAT_VERSION: u64 = 1;
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const RECORDS: TableDefinition<&str, (Revision, &[u8])> = TableDefinition::new("records");
const CACHE_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another process has the records open")]
    InUse,
    #[error("the records have format {0}, and this release reads format {FORMAT_VERSION}")]
    UnknownFormat(u64),
    #[error(transparent)]
    Database(#[from] redb::Error),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stored<T> {
    pub value: T,
    /// Of the commit that last wrote it.
    pub revision: Revision,
}

#[derive(Clone)]
pub struct Records {
    database: Arc<Database>,
    writer: mpsc::Sender<writer::Job>,
}

impl Records {
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        let database = match Database::builder().set_cache_size(CACHE_BYTES).create(path) {
            Err(redb::DatabaseError::DatabaseAlreadyOpen) => return Err(OpenError::InUse),
            opened => Arc::new(opened.map_err(redb::Error::from)?),
        };
        match stamp_format(&database)? {
            FORMAT_VERSION => Ok(Self { writer: writer::start(&database), database }),
            other => Err(OpenError::UnknownFormat(other)),
        }
    }

    /// All records as they are now, whatever is committed later.
    pub fn view(&self) -> tonic::Result<View> {
        let reading = self.database.begin_read().or_internal("reading records")?;
        reading.open_table(RECORDS).map(View).or_internal("reading records")
    }

    pub fn get<T: Message + Default>(&self, key: &Key<T>) -> tonic::Result<Option<Stored<T>>> {
        self.view()?.get(key)
    }

    pub fn list<T: Message + Default>(&self, prefix: &Key<T>) -> tonic::Result<Vec<Stored<T>>> {
        self.view()?.list(prefix)
    }

    /// Returns once the transaction is durable. `None`: a guard failed, and nothing changed.
    pub async fn commit(&self, transaction: Transaction) -> tonic::Result<Option<Revision>> {
        let (reply, outcome) = oneshot::channel();
        self.writer.send((transaction, reply)).await.or_internal("writing records")?;
        outcome.await.or_internal("writing records")?
    }
}

pub struct View(ReadOnlyTable<&'static str, (Revision, &'static [u8])>);

impl View {
    pub fn get<T: Message + Default>(&self, key: &Key<T>) -> tonic::Result<Option<Stored<T>>> {
        let found = self.0.get(key.as_str()).or_internal("reading a record")?;
        found.map(|entry| decode(key.as_str(), entry.value())).transpose()
    }

    /// In key order.
    pub fn list<T: Message + Default>(&self, prefix: &Key<T>) -> tonic::Result<Vec<Stored<T>>> {
        let mut found = Vec::new();
        for entry in self.0.range(prefix.as_str()..).or_internal("listing records")? {
            let (key, entry) = entry.or_internal("listing records")?;
            if !key.value().starts_with(prefix.as_str()) {
                break;
            }
            found.push(decode(key.value(), entry.value())?);
        }
        Ok(found)
    }
}

fn decode<T: Message + Default>(
    key: &str,
    (revision, bytes): (Revision, &[u8]),
) -> tonic::Result<Stored<T>> {
    let damaged = |error| Reason::DataLost.error(format!("record {key} is damaged: {error}"));
    Ok(Stored { value: T::decode(bytes).map_err(damaged)?, revision })
}

/// Returns the store's format, which is this release's if the store is new.
fn stamp_format(database: &Database) -> Result<u64, redb::Error> {
    let writing = database.begin_write()?;
    let mut meta = writing.open_table(META)?;
    if let Some(format) = meta.get("format")? {
        return Ok(format.value());
    }
    meta.insert("format", FORMAT_VERSION)?;
    drop(meta);
    writing.open_table(RECORDS)?;
    writing.commit()?;
    Ok(FORMAT_VERSION)
}
