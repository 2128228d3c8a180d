//! Trainers' leases. A lease exists while its record does, and heartbeats touch only the leader's
//! memory. Removing the record ends it: nothing more can be made under it, and the janitor deletes
//! what names it.

mod clocks;
mod terms;

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use coppice_proto::{
    Reason,
    internal::LeaseRecord,
    refusals::lease_not_found,
    v1::{AcquireLeaseRequest, Lease, LeaseRef},
};
use coppice_records::{Changes, Guard, Mirror, Records, Stored, Transaction, View, keys};
use futures::{StreamExt, stream};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::Instant;
use tonic::Result;

use clocks::{Clocks, Record, check_holder, id_of};

const MAX_PER_TENANT: usize = 1000;
const ENDED_AT_ONCE: usize = 32;

pub struct Leases {
    records: Records,
    mirror: Mirror<LeaseRecord>,
    /// Another leader has clocks of its own, so a lapse counts only during this one's term.
    term: Guard,
    clocks: Mutex<(Clocks, Changes<LeaseRecord>)>,
    /// A tenant acquires one lease at a time, which keeps its count exact.
    turns: ([tokio::sync::Mutex<()>; 32], RandomState),
}

impl Leases {
    pub fn new(records: Records, mirror: Mirror<LeaseRecord>, term: Guard) -> Self {
        let clocks = Mutex::new((Clocks::default(), mirror.changes()));
        Self { records, mirror, term, clocks, turns: Default::default() }
    }

    pub async fn acquire(&self, tenant: &str, request: AcquireLeaseRequest) -> Result<Lease> {
        let new = terms::new_lease(request)?;
        let (turns, hasher) = &self.turns;
        let _turn = turns[hasher.hash_one(tenant) as usize % turns.len()].lock().await;
        let lease = self.records.change(|view| self.acquisition(view, tenant, new.clone())).await?;
        // So that an earlier holder is refused from now on. The lease is made either way.
        let _ = self.mirror.caught_up().await;
        Ok(lease)
    }

    pub async fn renew(&self, tenant: &str, held: &LeaseRef) -> Result<Lease> {
        let renewed = self.clocks().renew(tenant, held);
        if renewed.is_ok() {
            return renewed;
        }
        // A refusal is final for the trainer, so it must not come from a mirror that lags.
        self.mirror.caught_up().await?;
        self.clocks().renew(tenant, held)
    }

    pub async fn release(&self, tenant: &str, held: &LeaseRef) -> Result<()> {
        let plan = |view: View| async move {
            let stored = view.get(&keys::lease(&held.lease_id)).await?;
            let stored = stored.filter(|stored| stored.value.tenant == tenant);
            let stored = stored.ok_or_else(|| lease_not_found(&held.lease_id))?;
            check_holder(&stored.value.lease.clone().unwrap_or_default(), held)?;
            Ok((removal(&stored), ()))
        };
        self.records.change(plan).await?;
        metrics::counter!("coppice_leases_ended_total", "cause" => "released").increment(1);
        Ok(())
    }

    pub async fn list(&self, tenant: &str) -> Result<Vec<Lease>> {
        self.mirror.caught_up().await?;
        Ok(self.clocks().list(tenant))
    }

    pub fn pulse(self: &Arc<Self>) {
        let mut clocks = self.clocks();
        let lapsed = clocks.pulse(Instant::now());
        metrics::gauge!("coppice_leases").set(clocks.count() as f64);
        if !lapsed.is_empty() {
            let leases = self.clone();
            tokio::spawn(async move {
                stream::iter(lapsed).for_each_concurrent(ENDED_AT_ONCE, |it| leases.end(it)).await;
            });
        }
    }

    async fn end(&self, lapsed: Record) {
        let (lease, tenant) = (id_of(&lapsed.value), &lapsed.value.tenant);
        match self.records.commit(removal(&lapsed).when(self.term.clone())).await {
            Ok(Some(_)) => {
                tracing::info!(lease, tenant, "a lease has lapsed");
                metrics::counter!("coppice_leases_ended_total", "cause" => "lapsed").increment(1);
            }
            // It was taken over or released, which the mirror will show, or the term is over.
            Ok(None) => {}
            Err(_) => self.clocks().reprieve(&lapsed.value),
        }
    }

    async fn acquisition(
        &self,
        view: View,
        tenant: &str,
        mut lease: Lease,
    ) -> Result<(Transaction, Lease)> {
        let (mut change, mut earlier) = (Transaction::new(), None);
        if !lease.name.is_empty() {
            let name = keys::lease_name(tenant, &lease.name);
            let named = view.get(&name).await?;
            if let Some(named) = &named {
                earlier = view.get(&keys::lease(&named.value)).await?;
            }
            if let Some(taken) = earlier.as_ref().and_then(|it| it.value.lease.clone()) {
                (lease.id, lease.created_at) = (taken.id, taken.created_at);
                lease.generation = taken.generation + 1;
            }
            change = change.when(Guard::unchanged(&name, named.as_ref())).put(&name, &lease.id);
        }
        if earlier.is_none() && self.clocks().count_of(tenant) >= MAX_PER_TENANT {
            return Err(Reason::OverQuota.error(format!("the tenant has {MAX_PER_TENANT} leases")));
        }
        let key = keys::lease(&lease.id);
        let record = LeaseRecord { lease: Some(lease.clone()), tenant: tenant.into() };
        Ok((change.when(Guard::unchanged(&key, earlier.as_ref())).put(&key, &record), lease))
    }

    /// The clocks, with all that the mirror has heard.
    fn clocks(&self) -> MappedMutexGuard<'_, Clocks> {
        MutexGuard::map(self.clocks.lock(), |(clocks, changes)| {
            while let Some(change) = changes.try_next() {
                clocks.observe(change);
            }
            clocks
        })
    }
}

fn removal(stored: &Stored<LeaseRecord>) -> Transaction {
    let key = keys::lease(id_of(&stored.value));
    let removal = Transaction::new().when(Guard::unchanged(&key, Some(stored))).remove(&key);
    match stored.value.lease.as_ref().filter(|lease| !lease.name.is_empty()) {
        Some(lease) => removal.remove(&keys::lease_name(&stored.value.tenant, &lease.name)),
        None => removal,
    }
}
