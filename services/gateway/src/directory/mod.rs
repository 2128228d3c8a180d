//! Every sandbox's record, in memory and indexed.

mod index;

use std::{collections::HashMap, sync::Arc};

use coppice_proto::internal::SandboxRecord;
use coppice_records::{Change, Changes, Mirror, keys};
use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::Result;

pub use self::index::{Index, Term, started};
use crate::routing::Found;

#[derive(Clone)]
pub struct Directory {
    mirror: Mirror<SandboxRecord>,
    index: Arc<Mutex<(Changes<SandboxRecord>, Index)>>,
    /// By sandbox id.
    watchers: Arc<Mutex<HashMap<String, watch::Sender<()>>>>,
}

struct Watcher<'a> {
    directory: &'a Directory,
    id: &'a str,
    changed: watch::Receiver<()>,
}

impl Directory {
    pub fn new(mirror: Mirror<SandboxRecord>) -> Self {
        let index = Arc::new(Mutex::new((mirror.changes(), Index::default())));
        Self { mirror, index, watchers: Arc::default() }
    }

    pub fn get(&self, id: &str) -> Option<Found> {
        self.mirror.get(&keys::sandbox(id))
    }

    /// Returns once it has every earlier commit.
    pub async fn catch_up(&self) -> Result<()> {
        self.mirror.caught_up().await
    }

    /// The index has all that the mirror has.
    pub fn search<T>(&self, search: impl FnOnce(&Index) -> T) -> T {
        let (changes, index) = &mut *self.index.lock();
        while let Some(change) = changes.try_next() {
            index.apply(change);
        }
        search(index)
    }

    pub async fn all(&self, term: Term<'_>) -> Result<Vec<Found>> {
        self.catch_up().await?;
        Ok(self.search(|index| index.walk(&[term], true, None).cloned().collect()))
    }

    /// Returns once the sandbox has a record that passes.
    pub async fn until(&self, id: &str, passes: impl Fn(&Found) -> bool) {
        let changed = self.watchers.lock().entry(id.into()).or_default().subscribe();
        let mut watcher = Watcher { directory: self, id, changed };
        while !self.get(id).is_some_and(|found| passes(&found)) {
            // The sender stays for as long as any watcher does.
            _ = watcher.changed.changed().await;
        }
    }

    /// Wakes the watchers, and keeps the index from falling behind between searches.
    pub async fn follow(self) {
        let mut changes = self.mirror.changes();
        loop {
            let change = changes.next().await;
            self.search(|_| ());
            let watchers = self.watchers.lock();
            let wake = |watcher: &watch::Sender<()>| watcher.send_replace(());
            match change {
                Change::StartOver(_) => watchers.values().for_each(wake),
                Change::Record { new, .. } => {
                    new.and_then(|it| watchers.get(it.value.id())).into_iter().for_each(wake);
                }
            }
        }
    }
}

impl Drop for Watcher<'_> {
    fn drop(&mut self) {
        let mut watchers = self.directory.watchers.lock();
        // Under the lock, so that of two who go together the second sees that it is the last.
        self.changed = watch::channel(()).1;
        if watchers.get(self.id).is_some_and(watch::Sender::is_closed) {
            watchers.remove(self.id);
        }
    }
}
