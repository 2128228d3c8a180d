//! What each tenant uses, and may use.

use std::collections::HashMap;

use coppice_proto::{
    Reason,
    internal::Usage,
    v1::{Priority, Quota, Resources},
};
use tonic::Result;

/// One in this many of the sandboxes that a quota holds is for high priority only.
const RESERVE_SHARE: u64 = 16;
const UNITS: [&str; 3] = ["sandboxes", "CPUs", "MiB of memory"];

/// In `UNITS`.
pub type Amount = [u64; 3];

pub fn amount_of(resources: Resources, count: u32) -> Amount {
    [1, resources.cpus, resources.memory_mib].map(|each| u64::from(each) * u64::from(count))
}

pub fn reported(usage: &Usage) -> Amount {
    [usage.sandboxes.into(), usage.cpus.into(), usage.memory_mib]
}

#[derive(Default)]
pub struct Ledger {
    /// By sandboxes that run and by grants that are not claimed yet.
    used: HashMap<String, Amount>,
    limits: HashMap<String, Amount>,
}

impl Ledger {
    pub fn set_quota(&mut self, quota: &Quota) {
        let limits = [quota.sandboxes.into(), quota.cpus.into(), quota.memory_mib];
        match limits {
            [0, 0, 0] => self.limits.remove(&quota.tenant),
            _ => self.limits.insert(quota.tenant.clone(), limits),
        };
    }

    pub fn clear_quotas(&mut self) {
        self.limits.clear();
    }

    pub fn has_quota(&self, tenant: &str) -> bool {
        self.limits.contains_key(tenant)
    }

    pub fn charge(&mut self, tenant: &str, amount: Amount) {
        self.adjust(tenant, amount, u64::saturating_add);
    }

    pub fn refund(&mut self, tenant: &str, amount: Amount) {
        self.adjust(tenant, amount, u64::saturating_sub);
    }

    pub fn sandboxes(&self, tenant: &str) -> u64 {
        self.used.get(tenant).map_or(0, |used| used[0])
    }

    /// Whether one more such sandbox is within the quota now.
    pub fn allows(&self, tenant: &str, resources: Resources, priority: Priority) -> bool {
        let Some(limits) = self.limits.get(tenant) else { return true };
        let used = self.used.get(tenant).copied().unwrap_or_default();
        amount_of(resources, 1).into_iter().zip(limits).zip(used).all(|((each, &limit), used)| {
            let holds = limit / each.max(1);
            let is_open = priority == Priority::High || holds < 2;
            let held_back = if is_open { 0 } else { holds.div_ceil(RESERVE_SHARE) };
            limit == 0 || used.saturating_add((1 + held_back) * each) <= limit
        })
    }

    /// Fails if even one such sandbox is over the quota.
    pub fn judge(&self, tenant: &str, resources: Resources) -> Result<()> {
        let limits = self.limits.get(tenant).copied().unwrap_or_default();
        let mut parts = amount_of(resources, 1).into_iter().zip(limits).zip(UNITS);
        match parts.find(|&((each, limit), _)| limit != 0 && each > limit) {
            Some(((each, limit), unit)) => Err(Reason::OverQuota
                .error(format!("it needs {each} {unit}, and the tenant's whole quota is {limit}"))),
            None => Ok(()),
        }
    }

    fn adjust(&mut self, tenant: &str, amount: Amount, apply: fn(u64, u64) -> u64) {
        let (tenant, used) =
            self.used.remove_entry(tenant).unwrap_or_else(|| (tenant.into(), [0; 3]));
        let used = [0, 1, 2].map(|part| apply(used[part], amount[part]));
        if used != [0; 3] {
            self.used.insert(tenant, used);
        }
    }
}
