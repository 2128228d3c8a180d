//! Takes new layers into `layers/` in the background.

use std::{io, sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Cache, entry::Entry};
use crate::blocking;

const RETRY_AFTER: Duration = Duration::from_secs(5);

pub struct Settler {
    tasks: TaskTracker,
    closing: CancellationToken,
    /// Apart from syncs, so that a slow disk does not hold diffs in tmpfs.
    packs: Semaphore,
    syncs: Semaphore,
}

impl Default for Settler {
    fn default() -> Self {
        Self {
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            packs: Semaphore::new(4),
            syncs: Semaphore::new(8),
        }
    }
}

impl Settler {
    pub fn run_until_closed(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.closing.clone().run_until_cancelled_owned(work));
    }

    pub async fn finish(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

impl Cache {
    pub(super) fn settle(self: &Arc<Self>, entry: &Arc<Entry>, place: OwnedSemaphorePermit) {
        let (cache, entry) = (self.clone(), entry.clone());
        self.settler.tasks.spawn(async move {
            let _place = place;
            if cache.pack_until_done(&entry).await
                // Never tried twice: after a failed sync, the next one reports success.
                && let Err(error) = cache.keep(&entry).await
            {
                tracing::error!(layer = entry.id, %error, "a layer will not survive a restart");
            }
        });
    }

    /// The disk may be full for a while. The layer serves reads all the same.
    async fn pack_until_done(&self, entry: &Arc<Entry>) -> bool {
        loop {
            let is_last_try = self.settler.closing.is_cancelled();
            let turn = self.settler.packs.acquire().await;
            let Err(error) = self.pack(entry).await else { return true };
            drop(turn);
            tracing::warn!(layer = entry.id, %error, "cannot write a sealed layer");
            if is_last_try {
                return false;
            }
            self.settler.closing.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await;
        }
    }

    pub(super) async fn pack(&self, entry: &Arc<Entry>) -> io::Result<()> {
        let entry = entry.clone();
        blocking(move || entry.pack()).await
    }

    async fn keep(&self, entry: &Arc<Entry>) -> io::Result<()> {
        let _turn = self.settler.syncs.acquire().await;
        let entry = entry.clone();
        blocking(move || entry.keep()).await
    }
}
