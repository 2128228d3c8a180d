//! A copy of some records in memory. It answers at once, also while the store is out of reach.

use std::{
    collections::{BTreeMap, HashSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use coppice_proto::Reason;
use futures::StreamExt;
use parking_lot::RwLock;
use prost::Message;
use tokio::{
    sync::{broadcast, watch},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Result, Status};

use crate::{
    Key, Revision, Stored,
    shared::SharedRead,
    store::{Store, Update},
    view::decode,
};

/// How many changes a subscriber may fall behind before it has to start over.
const BACKLOG: usize = 4096;
const CATCH_UP_WITHIN: Duration = Duration::from_secs(10);

pub struct Mirror<T>(Arc<Follower<T>>);

struct Follower<T> {
    store: Arc<dyn Store>,
    prefix: String,
    replica: Arc<Replica<T>>,
    horizon: SharedRead<Revision>,
    _feed: AbortOnDropHandle<()>,
}

struct Replica<T> {
    records: RwLock<BTreeMap<String, Arc<Stored<T>>>>,
    /// Why each record that cannot be decoded is missing from `records`.
    damaged: RwLock<BTreeMap<String, Status>>,
    revision: watch::Sender<Revision>,
    /// Sent to under the write lock, so that a subscription can start from a known state.
    changes: broadcast::Sender<Change<T>>,
}

pub enum Change<T> {
    /// Forget everything: these are all the records. It comes first, and after falling behind.
    StartOver(Vec<Arc<Stored<T>>>),
    /// `None`: the record was, or now is, absent.
    Record { key: String, old: Option<Arc<Stored<T>>>, new: Option<Arc<Stored<T>>> },
}

pub struct Changes<T> {
    mirror: Mirror<T>,
    receiver: Option<broadcast::Receiver<Change<T>>>,
}

impl<T: Message + Default + 'static> Mirror<T> {
    pub(crate) async fn start(store: Arc<dyn Store>, prefix: &str) -> Result<Self> {
        let mut updates = store.watch(prefix).await?;
        let replica = Arc::new(Replica {
            records: RwLock::default(),
            damaged: RwLock::default(),
            revision: watch::Sender::new(0),
            changes: broadcast::Sender::new(BACKLOG),
        });
        let closed = || Reason::Unavailable.error("the records could not be listed");
        replica.apply(updates.next().await.ok_or_else(closed)?);
        let fed = replica.clone();
        let _feed = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(update) = updates.next().await {
                fed.apply(update);
            }
        }));
        let (prefix, horizon) = (prefix.into(), SharedRead::default());
        Ok(Self(Arc::new(Follower { store, prefix, replica, horizon, _feed })))
    }
}

impl<T> Mirror<T> {
    pub fn get(&self, key: &Key<T>) -> Option<Arc<Stored<T>>> {
        self.0.replica.records.read().get(key.as_str()).cloned()
    }

    /// In key order.
    pub fn values(&self) -> Vec<Arc<Stored<T>>> {
        self.0.replica.records.read().values().cloned().collect()
    }

    /// The values under a longer prefix, in key order.
    pub fn under(&self, prefix: &Key<T>) -> Vec<Arc<Stored<T>>> {
        let (records, prefix) = (self.0.replica.records.read(), prefix.as_str());
        let onward = records.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        onward.take_while(|(key, _)| key.starts_with(prefix)).map(|(_, it)| it.clone()).collect()
    }

    pub fn changes(&self) -> Changes<T> {
        Changes { mirror: self.clone(), receiver: None }
    }

    /// Returns once the mirror has every commit that was made before this call. While it lacks a
    /// record that is damaged, this is `DATA_LOST`, so that nobody takes that one for absent.
    pub async fn caught_up(&self) -> Result<()> {
        let reached = async {
            let horizon = self.horizon().await?;
            let _ = self.0.replica.revision.subscribe().wait_for(|&at| at >= horizon).await;
            self.0.replica.damaged.read().values().next().cloned().map_or(Ok(()), Err)
        };
        let late = |_| Reason::Unavailable.error("the record store is slow to send its changes");
        timeout(CATCH_UP_WITHIN, reached).await.map_err(late)?
    }

    async fn horizon(&self) -> Result<Revision> {
        let Follower { store, prefix, replica, horizon, .. } = &*self.0;
        let read = async {
            let seen = *replica.revision.borrow();
            store.horizon(prefix, seen).await
        };
        horizon.get(read).await
    }
}

impl<T: Message + Default> Replica<T> {
    fn apply(&self, update: Update) {
        let mut entries = Vec::with_capacity(update.entries.len());
        let mut damaged = self.damaged.write();
        if update.complete {
            damaged.clear();
        }
        for (key, entry) in update.entries {
            damaged.remove(&key);
            let decoded = entry.map(|entry| decode(&key, &entry)).transpose();
            if let Err(error) = &decoded {
                tracing::error!("{}", error.message());
                damaged.insert(key.clone(), error.clone());
            }
            entries.push((key, decoded.ok().flatten().map(Arc::new)));
        }
        let mut records = self.records.write();
        if update.complete {
            let named: HashSet<_> = entries.iter().map(|(key, _)| key).collect();
            let gone = records.keys().filter(|key| !named.contains(key));
            let gone: Vec<_> = gone.map(|key| (key.clone(), None)).collect();
            entries.extend(gone);
        }
        let revision = |record: &Option<Arc<Stored<T>>>| record.as_ref().map(|it| it.revision);
        for (key, new) in entries {
            let old = match &new {
                Some(new) => records.insert(key.clone(), new.clone()),
                None => records.remove(&key),
            };
            if revision(&old) != revision(&new) {
                let _ = self.changes.send(Change::Record { key, old, new });
            }
        }
        drop(records);
        self.revision.send_replace(update.revision);
    }
}

impl<T> Changes<T> {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Change<T> {
        if let Some(receiver) = &mut self.receiver
            && let Ok(change) = receiver.recv().await
        {
            return change;
        }
        self.start_over()
    }

    /// `None`: the subscriber has seen all that the mirror holds.
    pub fn try_next(&mut self) -> Option<Change<T>> {
        match self.receiver.as_mut().map(broadcast::Receiver::try_recv) {
            Some(Ok(change)) => Some(change),
            Some(Err(broadcast::error::TryRecvError::Empty)) => None,
            _ => Some(self.start_over()),
        }
    }

    fn start_over(&mut self) -> Change<T> {
        let replica = &self.mirror.0.replica;
        let records = replica.records.read();
        self.receiver = Some(replica.changes.subscribe());
        Change::StartOver(records.values().cloned().collect())
    }
}

impl<T> Clone for Mirror<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Clone for Change<T> {
    fn clone(&self) -> Self {
        match self {
            Self::StartOver(all) => Self::StartOver(all.clone()),
            Self::Record { key, old, new } => {
                Self::Record { key: key.clone(), old: old.clone(), new: new.clone() }
            }
        }
    }
}
