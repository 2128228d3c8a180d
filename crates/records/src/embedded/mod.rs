//! The store of one machine: a redb file.

mod reader;
mod writer;

use std::{future::pending, path::Path, sync::Arc, time::Duration};

use coppice_proto::OrInternal;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::BoxStream};
use redb::{Database, ReadableTable, TableDefinition};
use tokio::sync::broadcast::error::RecvError;
use tonic::{Result, async_trait};

use crate::{
    Revision, Transaction,
    store::{Reader, SessionId, Store, Update},
};
use reader::Moment;
use writer::{Job, Writer};

const FORMAT_VERSION: u64 = 1;
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const RECORDS: TableDefinition<&str, (Revision, &[u8])> = TableDefinition::new("records");
/// The session that owns a key, for those that have one.
const OWNERS: TableDefinition<&str, SessionId> = TableDefinition::new("owners");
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

pub struct Embedded {
    database: Arc<Database>,
    writer: Writer,
}

impl Embedded {
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        let database = match Database::builder().set_cache_size(CACHE_BYTES).create(path) {
            Err(redb::DatabaseError::DatabaseAlreadyOpen) => return Err(OpenError::InUse),
            opened => Arc::new(opened.map_err(redb::Error::from)?),
        };
        match prepare(&database)? {
            FORMAT_VERSION => Ok(Self { writer: Writer::start(&database), database }),
            other => Err(OpenError::UnknownFormat(other)),
        }
    }
}

#[async_trait]
impl Store for Embedded {
    fn reader(&self) -> Arc<dyn Reader> {
        Arc::new(Moment::of(&self.database))
    }

    async fn commit(&self, transaction: Transaction) -> Result<Option<Revision>> {
        self.writer.run(Job::Commit(transaction)).await
    }

    async fn watch(&self, prefix: &str) -> Result<BoxStream<'static, Update>> {
        let mut commits = self.writer.subscribe();
        let first = Moment::of(&self.database).everything(prefix)?;
        let (database, prefix) = (Arc::downgrade(&self.database), prefix.to_owned());
        let updates = async_stream::stream! {
            let mut listed_at = first.revision;
            yield first;
            loop {
                match commits.recv().await {
                    Ok(commit) if commit.revision <= listed_at => {}
                    Ok(commit) => {
                        let ours = commit.entries.iter().filter(|(key, _)| key.starts_with(&prefix));
                        yield Update { entries: ours.cloned().collect(), ..*commit };
                    }
                    Err(RecvError::Lagged(_)) => {
                        let listed = database.upgrade().map(|it| Moment::of(&it).everything(&prefix));
                        let Some(listed) = listed else { break };
                        let Ok(all) = listed.inspect_err(give_up) else { break };
                        listed_at = all.revision;
                        yield all;
                    }
                    Err(RecvError::Closed) => break,
                }
            }
        };
        Ok(updates.boxed())
    }

    async fn horizon(&self, _: &str, _: Revision) -> Result<Revision> {
        Moment::of(&self.database).revision()
    }

    /// It cannot expire, since its holder and the store are one process.
    async fn open_session(&self, _: Duration) -> Result<(SessionId, BoxFuture<'static, ()>)> {
        let opened = self.writer.run(Job::OpenSession).await?;
        Ok((opened.ok_or("it was refused").or_internal("opening a session")?, pending().boxed()))
    }

    async fn close_session(&self, session: SessionId) -> Result<()> {
        self.writer.run(Job::CloseSession(session)).await.map(drop)
    }
}

fn give_up(error: &tonic::Status) {
    tracing::error!(error = error.message(), "a mirror of the records has stopped");
}

/// Returns the store's format, which is this release's if the store is new. Ends the sessions of
/// the process that had it before.
fn prepare(database: &Database) -> Result<u64, redb::Error> {
    let writing = database.begin_write()?;
    let mut meta = writing.open_table(META)?;
    let format = meta.get("format")?.map_or(FORMAT_VERSION, |format| format.value());
    if format != FORMAT_VERSION {
        return Ok(format);
    }
    meta.insert("format", FORMAT_VERSION)?;
    let (mut records, mut owners) = (writing.open_table(RECORDS)?, writing.open_table(OWNERS)?);
    while let Some((key, _)) = owners.pop_first()? {
        records.remove(key.value())?;
    }
    drop((meta, records, owners));
    writing.commit()?;
    Ok(FORMAT_VERSION)
}
