//! The seam between `Records` and what keeps them. Only a store's implementation needs this.

use std::{sync::Arc, time::Duration};

use futures::{future::BoxFuture, stream::BoxStream};
use tonic::{Result, async_trait};

pub use crate::transaction::{Expected, Write};
use crate::{Revision, Stored, Transaction};

pub type SessionId = u64;
pub type Entry = Stored<Vec<u8>>;

#[async_trait]
pub trait Store: Send + Sync + 'static {
    fn reader(&self) -> Arc<dyn Reader>;

    /// An error means that nothing was written, and nothing will be.
    async fn commit(&self, transaction: Transaction) -> Result<Option<Revision>>;

    /// Starts with a complete update, and outlasts outages.
    async fn watch(&self, prefix: &str) -> Result<BoxStream<'static, Update>>;

    /// A revision that a watch of `prefix`, now at `seen`, reaches once it has every commit so far.
    async fn horizon(&self, prefix: &str, seen: Revision) -> Result<Revision>;

    /// The future keeps the session alive. It ends before the store could let the session expire.
    async fn open_session(&self, ttl: Duration) -> Result<(SessionId, BoxFuture<'static, ()>)>;

    /// Removes the keys that were last put for the session.
    async fn close_session(&self, session: SessionId) -> Result<()>;
}

/// Reads at one revision.
#[async_trait]
pub trait Reader: Send + Sync {
    async fn get(&self, key: &str) -> Result<Option<Entry>>;

    /// In key order.
    async fn list(&self, prefix: &str) -> Result<Vec<(String, Entry)>>;
}

/// Brings a copy up to `revision`. One commit is never split between updates.
pub struct Update {
    pub revision: Revision,
    /// Keys that it does not name are gone.
    pub complete: bool,
    /// In the order of their commits. `None`: removed.
    pub entries: Vec<(String, Option<Entry>)>,
}

impl Update {
    pub fn complete(revision: Revision, entries: Vec<(String, Entry)>) -> Self {
        let entries = entries.into_iter().map(|(key, entry)| (key, Some(entry))).collect();
        Self { revision, complete: true, entries }
    }
}
