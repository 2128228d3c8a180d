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
const LONGEST_GAP: Duration = Duration::from_secs(1);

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

#[cfg(test)]
mod tests {
    use super::*;

    struct Bench(Clocks, Instant);

    impl Bench {
        /// Its lease has a ttl of two seconds, and a grace of three.
        fn new() -> Self {
            let mut bench = Self(Clocks::default(), Instant::now());
            bench.0.observe(Change::StartOver(vec![record(1)]));
            bench.pulses(1, 0);
            bench
        }

        fn pulses(&mut self, count: u32, apart_ms: u64) -> usize {
            let mut pulse = |_| {
                self.1 += Duration::from_millis(apart_ms);
                self.0.pulse(self.1).len()
            };
            (0..count).map(&mut pulse).sum()
        }

        fn renew(&mut self, tenant: &str, generation: u64) -> Option<Reason> {
            let held = LeaseRef { lease_id: "l".into(), generation };
            Reason::of(&self.0.renew(tenant, &held).err()?)
        }

        fn in_grace(&self) -> bool {
            self.0.list("a")[0].in_grace
        }
    }

    fn record(generation: u64) -> Record {
        let [ttl, grace] = [2, 3].map(|it| Some(time::span(Duration::from_secs(it))));
        let lease = Some(Lease { id: "l".into(), generation, ttl, grace, ..Lease::default() });
        Arc::new(Stored { value: LeaseRecord { lease, tenant: "a".into() }, revision: generation })
    }

    #[test]
    fn a_lease_lapses_once_after_its_ttl_and_grace_unless_it_is_renewed() {
        let mut bench = Bench::new();
        assert_eq!((bench.pulses(3, 500), bench.in_grace()), (0, false));
        assert_eq!((bench.pulses(6, 500), bench.in_grace()), (0, true));
        assert_eq!((bench.renew("a", 1), bench.in_grace()), (None, false));
        assert_eq!([9, 1, 99].map(|count| bench.pulses(count, 500)), [0, 1, 0]);
        assert_eq!(bench.renew("a", 1), Some(Reason::Unavailable));

        bench.0.reprieve(&record(1).value);
        assert_eq!((bench.renew("a", 1), bench.pulses(9, 500)), (None, 0));
    }

    #[test]
    fn time_passes_only_while_pulses_come_and_no_faster_with_more_gateways() {
        let mut bench = Bench::new();
        assert_eq!((bench.pulses(10, 60_000), bench.in_grace()), (0, false));
        assert_eq!([99, 1].map(|count| bench.pulses(count, 50)), [0, 1]);
    }

    #[test]
    fn a_takeover_restarts_the_clock_and_shuts_the_earlier_holder_out() {
        let mut bench = Bench::new();
        bench.pulses(9, 500);
        let change = |old, new| Change::Record { key: String::new(), old: Some(record(old)), new };
        bench.0.observe(change(1, Some(record(2))));
        assert_eq!(bench.pulses(9, 500), 0);
        assert_eq!(
            [1, 2, 0].map(|it| bench.renew("a", it)),
            [Some(Reason::LeaseTaken), None, None]
        );
        assert_eq!(bench.renew("b", 0), Some(Reason::LeaseNotFound));

        bench.0.observe(change(2, None));
        assert!(bench.0.tenants.is_empty() && bench.0.ends.is_empty());
    }
}
