//! How long each lease has gone without a heartbeat. Time here passes only between gateways' pulses
//! that come close together, which is when a heartbeat could have arrived.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use coppice_proto::{
    Reason, internal::LeaseRecord, refusals::lease_not_found, time, v1::Lease, v1::LeaseRef,
};
use coppice_records::{Change, Stored};
use tokio::time::Instant;
use tonic::Result;

/// A longer gap between pulses is an outage, and none of it counts.
const LONGEST_GAP: Duration = Duration::from_millis(1500);

pub type Record = Arc<Stored<LeaseRecord>>;

#[derive(Default)]
pub struct Clocks {
    now: Duration,
    last_pulse: Option<Instant>,
    /// By tenant, then id.
    tenants: HashMap<String, BTreeMap<String, Clock>>,
    /// When, tenant and id. A lease that is being ended is not here.
    ends: BTreeSet<(Duration, String, String)>,
}

struct Clock {
    record: Record,
    lease: Lease,
    renewed: Duration,
}

impl Clock {
    fn grace_begins(&self) -> Duration {
        self.renewed + time::duration(self.lease.ttl.unwrap_or_default())
    }

    fn end(&self) -> (Duration, String, String) {
        let at = self.grace_begins() + time::duration(self.lease.grace.unwrap_or_default());
        (at, self.record.value.tenant.clone(), self.lease.id.clone())
    }
}

impl Clocks {
    /// A lease's clock starts when its record is seen, or written again.
    pub fn observe(&mut self, change: Change<LeaseRecord>) {
        match change {
            Change::StartOver(all) => {
                self.tenants.clear();
                self.ends.clear();
                all.into_iter().for_each(|record| self.start(record));
            }
            Change::Record { old, new, .. } => {
                old.iter().for_each(|record| self.stop(&record.value));
                new.into_iter().for_each(|record| self.start(record));
            }
        }
    }

    /// Returns the leases that have lapsed, each once.
    pub fn pulse(&mut self, at: Instant) -> Vec<Record> {
        let gap = self.last_pulse.replace(at).map(|last| at - last);
        self.now += gap.filter(|&gap| gap <= LONGEST_GAP).unwrap_or_default();
        let mut lapsed = Vec::new();
        while self.ends.first().is_some_and(|(end, ..)| *end <= self.now)
            && let Some((_, tenant, id)) = self.ends.pop_first()
        {
            lapsed.extend(self.clock(&tenant, &id).map(|clock| clock.record.clone()));
        }
        lapsed
    }

    /// Takes back a lapsed lease that could not be ended. It lapses again unless it is renewed.
    pub fn reprieve(&mut self, record: &LeaseRecord) {
        self.ends.extend(self.clock(&record.tenant, id_of(record)).map(Clock::end));
    }

    pub fn renew(&mut self, tenant: &str, held: &LeaseRef) -> Result<Lease> {
        let clock = self.tenants.get_mut(tenant).and_then(|own| own.get_mut(&held.lease_id));
        let clock = clock.ok_or_else(|| lease_not_found(&held.lease_id))?;
        check_holder(&clock.lease, held)?;
        if !self.ends.remove(&clock.end()) {
            return Err(Reason::Unavailable.error("the lease has lapsed, and is being ended"));
        }
        clock.renewed = self.now;
        self.ends.insert(clock.end());
        Ok(clock.lease.clone())
    }

    /// Oldest first.
    pub fn list(&self, tenant: &str) -> Vec<Lease> {
        let show =
            |it: &Clock| Lease { in_grace: it.grace_begins() <= self.now, ..it.lease.clone() };
        let own = self.tenants.get(tenant).into_iter().flat_map(BTreeMap::values);
        let mut leases: Vec<_> = own.map(show).collect();
        leases.sort_by_key(|lease| time::system(lease.created_at));
        leases
    }

    pub fn count_of(&self, tenant: &str) -> usize {
        self.tenants.get(tenant).map_or(0, BTreeMap::len)
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    fn clock(&self, tenant: &str, id: &str) -> Option<&Clock> {
        self.tenants.get(tenant)?.get(id)
    }

    fn start(&mut self, record: Record) {
        let lease = record.value.lease.clone().unwrap_or_default();
        let clock = Clock { record, lease, renewed: self.now };
        let (_, tenant, id) = clock.end();
        self.ends.insert(clock.end());
        self.tenants.entry(tenant).or_default().insert(id, clock);
    }

    fn stop(&mut self, record: &LeaseRecord) {
        let Some(own) = self.tenants.get_mut(&record.tenant) else { return };
        if let Some(clock) = own.remove(id_of(record)) {
            self.ends.remove(&clock.end());
        }
        if own.is_empty() {
            self.tenants.remove(&record.tenant);
        }
    }
}

pub fn id_of(record: &LeaseRecord) -> &str {
    record.lease.as_ref().map_or("", |lease| &lease.id)
}

pub fn check_holder(lease: &Lease, held: &LeaseRef) -> Result<()> {
    if held.generation == 0 || held.generation == lease.generation {
        return Ok(());
    }
    Err(Reason::LeaseTaken.error(format!("lease {} has another holder now", lease.id)))
}
