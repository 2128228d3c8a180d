//! Keeps the cache within its limit. Whole layers and fetched pieces are each sure of half of it,
//! and borrow what the other does not use. Only what storage has is ever dropped.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Cache, entry::Entry};
use crate::blocking;

/// Each holds its index in memory.
const IDLE_REMOTE_LAYERS: usize = 1024;

impl Cache {
    pub(super) async fn trim_forever(self: Arc<Self>, mut inherited: Vec<String>) {
        loop {
            // An earlier server's files may be in storage too. One answer is enough: whatever is
            // stored later goes through this server.
            if self.has_too_many_files() && !inherited.is_empty() {
                match self.ask_which_are_stored(&inherited).await {
                    Ok(_) => inherited.clear(),
                    Err(status) => tracing::debug!("trimming the cache: {}", status.message()),
                }
            }
            let cache = self.clone();
            blocking(move || cache.trim()).await;
            self.remote.grown.notified().await;
        }
    }

    fn has_too_many_files(&self) -> bool {
        let (kept, limit) = (self.remote.kept_bytes.load(Relaxed), self.remote.limit);
        // The margin is what lets pieces grow.
        kept > limit / 2 && kept + self.remote.blocks.bytes() > limit - limit / 16
    }

    fn trim(&self) {
        if self.has_too_many_files() {
            let files = self.oldest_first(|entry, _| entry.is_kept() && entry.stored.initialized());
            for entry in files.iter().take_while(|_| self.has_too_many_files()) {
                entry.drop_file();
            }
        }
        self.remote.trim_pieces();

        if self.entries.lock().len() > IDLE_REMOTE_LAYERS {
            let idle = self.oldest_first(|entry, pins| pins == 0 && entry.is_remote());
            for entry in idle.iter().rev().skip(IDLE_REMOTE_LAYERS) {
                self.evict(&entry.id);
            }
        }
    }

    fn oldest_first(&self, wanted: impl Fn(&Entry, usize) -> bool) -> Vec<Arc<Entry>> {
        let all = Vec::from_iter(self.entries.lock().values().cloned());
        let mut chosen = Vec::from_iter(
            all.into_iter().filter(|(entry, pins)| wanted(entry, *pins)).map(|(entry, _)| entry),
        );
        chosen.sort_by_cached_key(|entry| entry.blob.last_read());
        chosen
    }
}
