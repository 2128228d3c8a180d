//! Frees the page cache that a command filled and nobody came back to. The kernel then reports
//! those pages to the hypervisor, and the host has them again.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::sleep;

use super::cgroup::Cgroup;

/// Less is not worth reading again.
pub const LEAST_BYTES: u64 = 32 << 20;
const FIRST_PATIENCE: Duration = Duration::from_secs(12);
const MOST_DOUBLINGS: u32 = 6;

/// What all of a guest's commands have in common.
#[derive(Default)]
pub struct Climate {
    /// Counts the restores.
    life: AtomicU64,
    /// Each reclaim doubles the wait for the next, or an agent whose steps are far apart would read
    /// the same files at every step.
    doublings: AtomicU32,
}

impl Climate {
    pub fn begin_life(&self) {
        self.life.fetch_add(1, Relaxed);
        self.doublings.store(0, Relaxed);
    }
}

pub struct Cooling<'a> {
    climate: &'a Climate,
    cgroup: Arc<Cgroup>,
    /// Of the last look, and the inactive cache at that time.
    life: u64,
    seen_bytes: u64,
    /// From before a restore. The host shares these pages, and they are the first to be reclaimed.
    inherited_bytes: u64,
}

impl<'a> Cooling<'a> {
    pub fn new(climate: &'a Climate, cgroup: Arc<Cgroup>) -> Self {
        let life = climate.life.load(Relaxed);
        Self { climate, cgroup, life, seen_bytes: 0, inherited_bytes: 0 }
    }

    /// For as long as the command has processes.
    pub async fn keep_on(&mut self) {
        loop {
            self.wait_and_reclaim().await;
        }
    }

    /// For what they left behind.
    pub async fn finish(mut self) {
        self.look();
        if self.is_worth_it(self.seen_bytes) {
            self.wait_and_reclaim().await;
        }
    }

    async fn wait_and_reclaim(&mut self) {
        let (doublings, before) = (self.climate.doublings.load(Relaxed), self.seen_bytes);
        sleep(FIRST_PATIENCE * (1 << doublings)).await;
        self.look();
        // The oldest go first, so as many as were there both times have not been used since.
        let cold_bytes = before.min(self.seen_bytes);
        if self.is_worth_it(cold_bytes) {
            self.climate.doublings.fetch_max((doublings + 1).min(MOST_DOUBLINGS), Relaxed);
            (self.seen_bytes, self.inherited_bytes) = (self.seen_bytes - cold_bytes, 0);
            let cgroup = self.cgroup.clone();
            // It fails if some of the pages could not go, which is no harm.
            let _ = tokio::task::spawn_blocking(move || cgroup.reclaim(cold_bytes)).await;
        }
    }

    fn look(&mut self) {
        self.seen_bytes = self.cgroup.inactive_cache();
        let life = self.climate.life.load(Relaxed);
        if life != std::mem::replace(&mut self.life, life) {
            self.inherited_bytes = self.seen_bytes;
        }
    }

    fn is_worth_it(&self, cold_bytes: u64) -> bool {
        cold_bytes >= LEAST_BYTES + 2 * self.inherited_bytes
    }
}
