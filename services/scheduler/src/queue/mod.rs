//! Who gets room, where and when. It does no I/O and reads no clock: it is told what happened, and
//! `advance` says what follows.

mod fit;
mod fleet;
mod quota;
mod round;
#[cfg(test)]
mod tests;
mod waiting;

use std::{
    collections::{HashMap, VecDeque},
    mem,
    time::Duration,
};

use coppice_proto::{
    Reason, ids,
    internal::{AdmitRequest, Grant, NodeStatus},
    time,
    v1::Quota,
};
use tokio::time::Instant;
use tonic::{Result, Status};

use fit::Needs;
use fleet::Fleet;
pub use fleet::Layers;
use quota::{Amount, Ledger, amount_of};
pub use waiting::Ticket;
use waiting::{Lane, Waiter, Waiting};

/// How long a grant holds room for a caller that never presents it.
const GRANT_LIFE: Duration = Duration::from_secs(5);
const MAX_WAIT: Duration = Duration::from_secs(3600);
const MAX_COUNT: u32 = 100_000;

#[derive(Default)]
pub struct Queue {
    fleet: Fleet,
    ledger: Ledger,
    waiting: Waiting,
    grants: HashMap<String, Held>,
    expiries: VecDeque<(Instant, String)>,
    /// Nodes or quotas have changed, so some that wait may never fit.
    must_judge: bool,
}

struct Held {
    tenant: String,
    node_id: String,
    count: u32,
    amount: Amount,
}

impl Queue {
    pub fn submit(
        &mut self,
        request: AdmitRequest,
        layers: Layers,
        now: Instant,
    ) -> Result<Ticket> {
        let AdmitRequest { place, tenant, count, queueing } = request;
        if !(1..=MAX_COUNT).contains(&count) {
            return Err(Reason::InvalidArgument
                .error(format!("one request is for 1 to {MAX_COUNT} sandboxes, not {count}")));
        }
        let (place, queueing) = (place.unwrap_or_default(), queueing.unwrap_or_default());
        let lane = Lane { priority: queueing.priority(), needs: Needs::of(&place) };
        self.judge(&tenant, &lane.needs)?;
        let deadline = now + queueing.max_wait.map_or(MAX_WAIT, time::duration).min(MAX_WAIT);
        self.waiting.add(Waiter { tenant, lane, place, layers, count, deadline })
    }

    pub fn cancel(&mut self, ticket: Ticket) {
        self.waiting.remove(ticket);
    }

    /// Stops holding a grant's room.
    pub fn release(&mut self, grant_id: &str) {
        let Some(held) = self.grants.remove(grant_id) else { return };
        self.ledger.refund(&held.tenant, held.amount);
        if let Some(node) = self.fleet.nodes.get_mut(&held.node_id) {
            node.granted -= held.count;
        }
    }

    pub fn report(&mut self, status: NodeStatus, now: Instant) {
        status.claimed_grants.iter().for_each(|id| self.release(id));
        self.must_judge |= self.fleet.report(status, &mut self.ledger, now);
    }

    pub fn set_registered(&mut self, node_id: &str, is_registered: bool, now: Instant) {
        self.fleet.set_registered(node_id, is_registered, now);
        self.must_judge = true;
    }

    pub fn set_drained(&mut self, node_id: &str, is_drained: bool) {
        self.fleet.set_drained(node_id, is_drained);
    }

    pub fn set_quota(&mut self, quota: &Quota) {
        self.ledger.set_quota(quota);
        self.must_judge = true;
    }

    pub fn clear_quotas(&mut self) {
        self.ledger.clear_quotas();
    }

    /// Grants what it can. An error ends its request.
    pub fn advance(&mut self, now: Instant) -> Vec<(Ticket, Result<Grant>)> {
        while let Some((_, id)) = self.expiries.front().filter(|(at, _)| *at <= now).cloned() {
            self.expiries.pop_front();
            self.release(&id);
        }
        self.must_judge |= self.fleet.age(&mut self.ledger, now);
        let mut outcomes = if mem::take(&mut self.must_judge) { self.hopeless() } else { vec![] };
        let seats = round::run(&self.waiting, &mut self.fleet, &mut self.ledger, now);
        for ((ticket, node_id), count) in seats {
            outcomes.push((ticket, Ok(self.grant(ticket, node_id, count, now))));
        }
        // A node that is still to report may well have room.
        while self.fleet.awaited_until().is_none()
            && let Some((_, ticket)) = self.waiting.first_deadline().filter(|(at, _)| *at <= now)
        {
            outcomes.push((ticket, Err(self.lateness(self.waiting.waiter(ticket)))));
            self.waiting.remove(ticket);
        }
        outcomes
    }

    /// When `advance` is needed even if nothing happens.
    pub fn next_due(&self) -> Option<Instant> {
        let deadline = self.waiting.first_deadline()?.0;
        let deadline = self.fleet.awaited_until().unwrap_or(deadline);
        Some(self.expiries.front().map_or(deadline, |(at, _)| deadline.min(*at)))
    }

    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    pub fn waiting(&self) -> &Waiting {
        &self.waiting
    }

    fn judge(&self, tenant: &str, needs: &Needs) -> Result<()> {
        self.fleet.judge(needs)?;
        self.ledger.judge(tenant, needs.resources)
    }

    fn hopeless(&mut self) -> Vec<(Ticket, Result<Grant>)> {
        let mut refused = Vec::new();
        for (tenant, line) in self.waiting.lines() {
            for (lane, tickets) in &line.lanes {
                if let Err(refusal) = self.judge(tenant, &lane.needs) {
                    refused.extend(tickets.iter().map(|&ticket| (ticket, Err(refusal.clone()))));
                }
            }
        }
        refused.iter().for_each(|(ticket, _)| self.cancel(*ticket));
        refused
    }

    fn grant(&mut self, ticket: Ticket, node_id: String, count: u32, now: Instant) -> Grant {
        let Waiter { tenant, lane, .. } = self.waiting.waiter(ticket);
        let grant = Grant { id: ids::random(), node_id, count, priority: lane.priority.into() };
        let (tenant, amount) = (tenant.clone(), amount_of(lane.needs.resources, count));
        let held = Held { tenant, node_id: grant.node_id.clone(), count, amount };
        self.grants.insert(grant.id.clone(), held);
        self.expiries.push_back((now + GRANT_LIFE, grant.id.clone()));
        self.waiting.satisfy(ticket, count);
        grant
    }

    fn lateness(&self, Waiter { tenant, lane, .. }: &Waiter) -> Status {
        Reason::NoCapacity.error(
            match self.ledger.allows(tenant, lane.needs.resources, lane.priority) {
                true => "no node had room in time",
                false => "the tenant was still at its quota when the wait ended",
            },
        )
    }
}
