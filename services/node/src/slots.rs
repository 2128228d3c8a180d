//! Everything that a VM needs which does not depend on what it will run, made ahead of time.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tonic::Result;

use crate::{Node, demand::Demand, machine::Machine};

/// Above the ranges that systemd and container runtimes hand out by default.
pub const FIRST_UID: u32 = 0x7100_0000;
const UID_COUNT: u32 = 0x0800_0000;
/// How long a pool rests after it failed to fill.
pub const RETRY_AFTER: Duration = Duration::from_secs(5);

pub struct Slots {
    spare: Mutex<VecDeque<Machine>>,
    demand: Mutex<Demand>,
    taken: Notify,
    next_uid: AtomicU32,
}

impl Slots {
    pub fn new(least: usize) -> Self {
        // A random start keeps two nodes on one machine apart.
        let next_uid = AtomicU32::new(rand::random());
        let demand = Mutex::new(Demand::new(least));
        Self { spare: Mutex::default(), demand, taken: Notify::new(), next_uid }
    }
}

pub fn count_pool_use(pool: &'static str, hit: bool) {
    let result = if hit { "hit" } else { "miss" };
    metrics::counter!("coppice_pool_uses_total", "pool" => pool, "result" => result).increment(1);
}

impl Node {
    #[tracing::instrument(target = "phase", name = "slot", skip_all)]
    pub(crate) async fn take_slot(&self) -> Result<Machine> {
        self.slots.demand.lock().note_use();
        loop {
            let Some(slot) = self.slots.spare.lock().pop_front() else {
                count_pool_use("hypervisors", false);
                return self.make_slot().await;
            };
            self.slots.taken.notify_one();
            if slot.exit().is_none() {
                count_pool_use("hypervisors", true);
                return Ok(slot);
            }
            slot.destroy().await;
        }
    }

    pub(crate) async fn keep_spare_slots(self) {
        while self.stopping.run_until_cancelled(self.slot_wanted()).await.is_some() {
            match self.make_slot().await {
                Ok(slot) => self.slots.spare.lock().push_back(slot),
                Err(error) => {
                    tracing::warn!("{}", error.message());
                    self.stopping.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await;
                }
            }
        }
        let spare = std::mem::take(&mut *self.slots.spare.lock());
        join_all(spare.into_iter().map(Machine::destroy)).await;
    }

    /// Also has the fillers look again.
    pub(crate) fn shrink_slots(&self, size: fn(&Demand) -> usize) {
        let size = size(&self.slots.demand.lock());
        // Dropping a spare machine destroys it.
        self.slots.spare.lock().truncate(size);
        self.slots.taken.notify_one();
    }

    async fn slot_wanted(&self) {
        let is_short = || self.slots.spare.lock().len() < self.slots.demand.lock().wanted();
        while !(is_short() && self.admission.has_memory_for_pools()) {
            self.slots.taken.notified().await;
        }
        self.pace.lull().await;
    }

    async fn make_slot(&self) -> Result<Machine> {
        let uid = FIRST_UID + self.slots.next_uid.fetch_add(1, Ordering::Relaxed) % UID_COUNT;
        Machine::spawn(self, uid).await
    }
}
