//! The transactional record store. Its model is etcd's: every commit has a revision, and a
//! transaction applies only if its guards hold. The embedded store is here, and etcd's in `etcd/`.

mod embedded;
pub mod keys;
mod mirror;
mod session;
mod shared;
pub mod store;
mod transaction;
mod view;

use std::{path::Path, sync::Arc, time::Duration};

use coppice_proto::Reason;
use prost::Message;
use tonic::Result;

pub use embedded::OpenError;
pub use keys::Key;
pub use mirror::{Change, Changes, Mirror};
pub use session::Session;
pub use shared::SharedReads;
use store::Store;
pub use transaction::{Guard, MAX_BYTES, MAX_OPERATIONS, Transaction};
pub use view::View;

pub type Revision = u64;

/// How many conflicts `Records::change` puts up with.
const MAX_PLANS: u64 = 100;

#[derive(Clone, Debug, PartialEq)]
pub struct Stored<T> {
    pub value: T,
    /// Of the commit that last wrote it.
    pub revision: Revision,
}

/// Every read sees all commits that returned before it began.
#[derive(Clone)]
pub struct Records(Arc<dyn Store>);

impl Records {
    pub fn new(store: impl Store) -> Self {
        Self(Arc::new(store))
    }

    /// Opens the embedded store, which one process holds at a time.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        embedded::Embedded::open(path).map(Self::new)
    }

    pub fn view(&self) -> View {
        View::new(self.0.reader())
    }

    pub async fn get<T: Message + Default>(&self, key: &Key<T>) -> Result<Option<Stored<T>>> {
        self.view().get(key).await
    }

    /// In key order.
    pub async fn list<T: Message + Default>(&self, prefix: &Key<T>) -> Result<Vec<Stored<T>>> {
        self.view().list(prefix).await
    }

    /// Returns once the transaction is durable. `None`: a guard failed. After that or an error,
    /// nothing has changed. A commit that is dropped half way may still apply.
    pub async fn commit(&self, transaction: Transaction) -> Result<Option<Revision>> {
        transaction.check_size()?;
        self.0.commit(transaction).await
    }

    /// Plans a change on one view and commits it, and plans again whenever a guard fails.
    pub async fn change<T, F>(&self, mut plan: impl FnMut(View) -> F) -> Result<T>
    where
        F: Future<Output = Result<(Transaction, T)>>,
    {
        for conflicts in 0..MAX_PLANS {
            let (transaction, outcome) = plan(self.view()).await?;
            if transaction.is_empty() || self.commit(transaction).await?.is_some() {
                return Ok(outcome);
            }
            // Rivals that keep colliding are spread out.
            if conflicts > 1 {
                let pause = Duration::from_millis(rand::random_range(0..=2 * conflicts));
                tokio::time::sleep(pause).await;
            }
        }
        Err(Reason::Unavailable.error("too many others are changing the same records"))
    }

    /// Copies the records under `prefix` into memory, and keeps the copy current.
    pub async fn mirror<T: Message + Default + 'static>(
        &self,
        prefix: &Key<T>,
    ) -> Result<Mirror<T>> {
        Mirror::start(self.0.clone(), prefix.as_str()).await
    }

    /// If this process dies, what it put for the session is gone after `ttl`.
    pub async fn session(&self, ttl: Duration) -> Result<Session> {
        Session::start(self.0.clone(), ttl).await
    }
}
