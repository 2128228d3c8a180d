//! Whether one more sandbox fits, and whose the running ones are.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use coppice_proto::{
    OrInternal, Reason,
    internal::{Grant, NodeStatus, Usage},
    v1::{NodeInfo, Priority, Resources},
};
use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::Result;

use crate::{Config, memory::Budget};

/// Of seats and of overcommit, left to high priority.
const RESERVE_SHARE: u32 = 16;
/// What a new sandbox is expected to touch soon.
const EXPECTED_MIB: u32 = 32;
/// Firecracker's limit.
const MAX_CPUS: usize = 32;
const MAX_DISK_MIB: u32 = 1 << 20;
/// The scheduler lets a grant expire by itself, so older claims need not be kept for it.
const MAX_CLAIMS: usize = 4096;
/// Memory comes free without notice.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

pub struct Admission {
    pub largest: Resources,
    pub budget: Budget,
    seat_count: u32,
    /// The most that guests' sizes may add up to.
    promisable_mib: u64,
    ledger: Arc<Ledger>,
}

#[derive(Default)]
struct Ledger {
    entries: Mutex<Entries>,
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct Entries {
    taken: u32,
    promised_mib: u64,
    /// Of the latest sandbox, which the next ones are taken to be like.
    usual_mib: u64,
    usage: BTreeMap<String, Usage>,
    claimed: Vec<String>,
}

/// Held for as long as a VM runs.
pub struct Seat {
    ledger: Arc<Ledger>,
    /// Unset for the node's own work, which counts toward no quota.
    user: Option<(String, Resources)>,
}

/// A grant that has been presented. Dropping it tells the scheduler that its seats are counted.
pub struct Claim {
    ledger: Arc<Ledger>,
    grant: Option<Grant>,
    seated: AtomicU32,
}

impl Admission {
    pub fn new(config: &Config) -> Result<Self> {
        let budget = Budget::new(config.memory_budget_mib)?;
        let cpus =
            thread::available_parallelism().or_internal("counting CPUs")?.get().min(MAX_CPUS);
        let largest = Resources {
            cpus: cpus as u32,
            memory_mib: budget.total_mib - budget.reserve_mib() / 2,
            disk_mib: MAX_DISK_MIB,
        };
        let promisable_mib = u64::from(budget.total_mib) * u64::from(config.overcommit);
        let seat_count = config.max_sandboxes;
        Ok(Self { largest, budget, seat_count, promisable_mib, ledger: Arc::default() })
    }

    /// Without a grant, a sandbox wakes for a call that has got this far, and may use the reserve.
    pub fn claim(&self, grant: Option<Grant>) -> Claim {
        Claim { ledger: self.ledger.clone(), grant, seated: AtomicU32::new(0) }
    }

    pub fn admit(&self, claim: &Claim, tenant: &str, resources: Resources) -> Result<Seat> {
        let priority = claim.grant.as_ref().map_or(Priority::High, Grant::priority);
        let seat = self.seat(priority, Some((tenant.into(), resources)))?;
        claim.seated.fetch_add(1, Relaxed);
        Ok(seat)
    }

    /// For a sandbox that runs already, whether or not it fits.
    pub fn readmit(&self, tenant: &str, resources: Resources) -> Seat {
        self.enter(&mut self.ledger.entries.lock(), Some((tenant.into(), resources)))
    }

    /// For a builder or a first boot, which sandboxes are waiting for.
    pub async fn wait_for_seat(&self) -> Result<Seat> {
        let mut changes = self.changes();
        loop {
            match self.seat(Priority::High, None) {
                Err(error) if Reason::of(&error) == Some(Reason::NoCapacity) => {
                    drop(tokio::time::timeout(LOOK_AGAIN, changes.changed()).await);
                }
                seat => return seat,
            }
        }
    }

    pub fn has_room(&self) -> bool {
        let free_mib = self.budget.free_mib().unwrap_or(0);
        self.room(Priority::Normal, &self.ledger.entries.lock(), free_mib) > 0
    }

    /// Well clear of pressure, or a pool would be filled and given up by turns.
    pub fn has_memory_for_pools(&self) -> bool {
        self.budget.free_mib().is_ok_and(|free| free > 2 * self.budget.reserve_mib())
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.ledger.changed.subscribe()
    }

    /// Admission's part of the node's report. Its claims are repeated until `forget` has them.
    pub fn status(&self) -> Result<NodeStatus> {
        let available_mib = self.budget.free_mib()?;
        let entries = self.ledger.entries.lock();
        let room = |priority| self.room(priority, &entries, available_mib);
        let info = NodeInfo {
            largest: Some(self.largest),
            running_sandboxes: entries.usage.values().map(|usage| usage.sandboxes).sum(),
            room: room(Priority::Normal),
            memory_mib: self.budget.total_mib,
            available_memory_mib: available_mib,
            ..NodeInfo::default()
        };
        Ok(NodeStatus {
            reserve: room(Priority::High) - info.room,
            info: Some(info),
            usage: entries.usage.clone(),
            claimed_grants: entries.claimed.clone(),
            ..NodeStatus::default()
        })
    }

    pub fn forget(&self, reported_claims: usize) {
        let claimed = &mut self.ledger.entries.lock().claimed;
        claimed.drain(..reported_claims.min(claimed.len()));
    }

    fn seat(&self, priority: Priority, user: Option<(String, Resources)>) -> Result<Seat> {
        let available_mib = self.budget.free_mib()?;
        let mut entries = self.ledger.entries.lock();
        if self.room(priority, &entries, available_mib) == 0 {
            return Err(Reason::NoCapacity.error(format!(
                "the node is full: it runs {} sandboxes, and has {available_mib} MiB free",
                entries.taken
            )));
        }
        Ok(self.enter(&mut entries, user))
    }

    fn enter(&self, entries: &mut Entries, user: Option<(String, Resources)>) -> Seat {
        entries.taken += 1;
        if let Some((tenant, resources)) = &user {
            let usage = entries.usage.entry(tenant.clone()).or_default();
            usage.sandboxes += 1;
            usage.cpus += resources.cpus;
            usage.memory_mib += u64::from(resources.memory_mib);
            entries.usual_mib = resources.memory_mib.into();
            entries.promised_mib += entries.usual_mib;
        }
        Seat { ledger: self.ledger.clone(), user }
    }

    fn room(&self, priority: Priority, entries: &Entries, available_mib: u32) -> u32 {
        let (mut seats, mut promisable_mib) = (self.seat_count, self.promisable_mib);
        let mut held_mib = self.budget.reserve_mib();
        if priority == Priority::High {
            held_mib -= held_mib / 2;
        } else {
            seats -= seats.div_ceil(RESERVE_SHARE).min(seats.saturating_sub(1));
            promisable_mib -= promisable_mib / u64::from(RESERVE_SHARE);
        }
        let by_size = promisable_mib.saturating_sub(entries.promised_mib);
        let by_size = by_size.div_ceil(entries.usual_mib.max(1)).try_into().unwrap_or(u32::MAX);
        let by_use = available_mib.saturating_sub(held_mib) / EXPECTED_MIB;
        seats.saturating_sub(entries.taken).min(by_size).min(by_use)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut entries = self.ledger.entries.lock();
        entries.taken -= 1;
        if let Some((tenant, resources)) = &self.user
            && let Some(usage) = entries.usage.get_mut(tenant)
        {
            usage.sandboxes -= 1;
            usage.cpus -= resources.cpus;
            usage.memory_mib -= u64::from(resources.memory_mib);
            if usage.sandboxes == 0 {
                entries.usage.remove(tenant);
            }
            entries.promised_mib -= u64::from(resources.memory_mib);
        }
        self.ledger.changed.send_replace(());
    }
}

impl Claim {
    pub fn is_granted(&self) -> bool {
        self.grant.is_some()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let as_granted = self.grant.as_ref().is_some_and(|it| it.count == *self.seated.get_mut());
        let claimed = &mut self.ledger.entries.lock().claimed;
        if claimed.len() < MAX_CLAIMS {
            claimed.extend(self.grant.take().map(|grant| grant.id));
        }
        // The scheduler counts a grant's seats already, so those can wait for the next heartbeat.
        if !as_granted {
            self.ledger.changed.send_replace(());
        }
    }
}
