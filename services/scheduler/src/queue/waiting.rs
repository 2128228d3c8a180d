//! The requests that wait. Those of a tenant with the same priority and needs share a lane, and
//! only the first in a lane is ever looked at, so a long queue costs no more than a short one.

use std::collections::{BTreeSet, HashMap};

use coppice_proto::{Reason, internal::PlaceRequest, v1::Priority};
use tokio::time::Instant;
use tonic::Result;

use super::{fit::Needs, fleet::Layers};

const MAX_REQUESTS: usize = 100_000;
pub const MAX_REQUESTS_PER_TENANT: usize = 10_000;

/// Numbers requests in their order of arrival.
pub type Ticket = u64;

#[derive(Clone, Eq, Hash, PartialEq)]
pub struct Lane {
    pub priority: Priority,
    pub needs: Needs,
}

pub struct Waiter {
    pub tenant: String,
    pub lane: Lane,
    pub place: PlaceRequest,
    pub layers: Layers,
    /// How many sandboxes it has yet to be granted.
    pub count: u32,
    pub deadline: Instant,
}

#[derive(Default)]
pub struct Line {
    pub lanes: HashMap<Lane, BTreeSet<Ticket>>,
    requests: usize,
    sandboxes: u64,
}

#[derive(Default)]
pub struct Waiting {
    waiters: HashMap<Ticket, Waiter>,
    lines: HashMap<String, Line>,
    deadlines: BTreeSet<(Instant, Ticket)>,
    last_ticket: Ticket,
}

impl Waiting {
    pub fn add(&mut self, waiter: Waiter) -> Result<Ticket> {
        let own = self.lines.get(&waiter.tenant).map_or(0, |line| line.requests);
        if own >= MAX_REQUESTS_PER_TENANT || self.waiters.len() >= MAX_REQUESTS {
            return Err(Reason::NoCapacity.error("the queue is full"));
        }
        self.last_ticket += 1;
        let (ticket, line) =
            (self.last_ticket, self.lines.entry(waiter.tenant.clone()).or_default());
        line.lanes.entry(waiter.lane.clone()).or_default().insert(ticket);
        line.requests += 1;
        line.sandboxes += u64::from(waiter.count);
        self.deadlines.insert((waiter.deadline, ticket));
        self.waiters.insert(ticket, waiter);
        Ok(ticket)
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        let waiter = self.waiters.remove(&ticket)?;
        self.deadlines.remove(&(waiter.deadline, ticket));
        let line = self.lines.get_mut(&waiter.tenant)?;
        line.requests -= 1;
        line.sandboxes -= u64::from(waiter.count);
        let lane = line.lanes.get_mut(&waiter.lane)?;
        lane.remove(&ticket);
        if lane.is_empty() {
            line.lanes.remove(&waiter.lane);
        }
        if line.requests == 0 {
            self.lines.remove(&waiter.tenant);
        }
        Some(waiter)
    }

    /// A request that has all it asked for leaves.
    pub fn satisfy(&mut self, ticket: Ticket, count: u32) {
        let Some(waiter) = self.waiters.get_mut(&ticket) else { return };
        if waiter.count == count {
            self.remove(ticket);
        } else if let Some(line) = self.lines.get_mut(&waiter.tenant) {
            waiter.count -= count;
            line.sandboxes -= u64::from(count);
        }
    }

    pub fn waiter(&self, ticket: Ticket) -> &Waiter {
        &self.waiters[&ticket]
    }

    pub fn holds(&self, ticket: Ticket) -> bool {
        self.waiters.contains_key(&ticket)
    }

    /// By tenant. None is empty.
    pub fn lines(&self) -> &HashMap<String, Line> {
        &self.lines
    }

    pub fn first_deadline(&self) -> Option<(Instant, Ticket)> {
        self.deadlines.first().copied()
    }

    pub fn sandboxes_of(&self, tenant: &str) -> u64 {
        self.lines.get(tenant).map_or(0, |line| line.sandboxes)
    }

    pub fn sandboxes(&self) -> u64 {
        self.lines.values().map(|line| line.sandboxes).sum()
    }
}
