//! One round of handing out room, a seat at a time. Each goes to the tenant that has the fewest,
//! for the first of its requests, by priority and then arrival, that some node can take.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap, btree_set},
};

use coppice_proto::v1::Priority;
use tokio::time::Instant;

use super::{
    fleet::{Fleet, Node},
    quota::{Ledger, amount_of},
    waiting::{Line, Ticket, Waiter, Waiting},
};

/// Returns how many seats each request gets on each node. They are already charged to the nodes and
/// the ledger.
pub fn run(
    waiting: &Waiting,
    fleet: &mut Fleet,
    ledger: &mut Ledger,
    now: Instant,
) -> BTreeMap<(Ticket, String), u32> {
    if waiting.lines().is_empty() {
        return BTreeMap::new();
    }
    let is_usage_known = fleet.awaited_until().is_none();
    let mut room = Room::of(fleet, now);
    let mut tenants: Vec<_> = (waiting.lines().iter())
        .filter(|(tenant, _)| is_usage_known || !ledger.has_quota(tenant))
        .map(|(tenant, line)| Contender::new(tenant, line, waiting))
        .collect();
    let mut turns: BinaryHeap<_> =
        tenants.iter().enumerate().filter_map(|(index, it)| it.turn(index, ledger)).collect();
    let mut seats = BTreeMap::new();
    while let Some(Reverse((_, _, index))) = turns.pop() {
        let tenant = &mut tenants[index];
        if let Some(seat) = tenant.take_seat(waiting, &mut room, ledger) {
            *seats.entry(seat).or_default() += 1;
            turns.extend(tenant.turn(index, ledger));
        }
    }
    seats
}

/// The live nodes, in the order of their ids, and which of them had room when the round began.
struct Room<'a> {
    nodes: Vec<&'a mut Node>,
    open: Vec<usize>,
    open_to_high: Vec<usize>,
}

impl<'a> Room<'a> {
    fn of(fleet: &'a mut Fleet, now: Instant) -> Self {
        let nodes: Vec<_> = fleet.nodes.values_mut().filter(|node| node.is_live(now)).collect();
        let open = |priority| (0..nodes.len()).filter(|&it| nodes[it].free(priority) > 0).collect();
        Self { open: open(Priority::Normal), open_to_high: open(Priority::High), nodes }
    }

    fn best_for(&mut self, waiter: &Waiter) -> Option<&mut Node> {
        let (priority, needs) = (waiter.lane.priority, &waiter.lane.needs);
        let candidates = match &needs.pinned_to {
            Some(id) => &[self.nodes.binary_search_by_key(&id, |node| &node.info.id).ok()?][..],
            None if priority == Priority::High => &self.open_to_high,
            None => &self.open,
        };
        let mut best = None;
        for &index in candidates.iter().rev() {
            let node = &self.nodes[index];
            let rank = node.rank(&waiter.place, waiter.layers);
            // Comparing platforms costs the most, so only a node that would win is asked.
            let would_win = best.as_ref().is_none_or(|(highest, _)| rank > *highest);
            if would_win && node.free(priority) > 0 && node.takes(needs) {
                best = Some((rank, index));
            }
        }
        Some(self.nodes[best?.1])
    }
}

/// A tenant's lanes that may still get a seat. Room only shrinks, so one that fails is dropped.
struct Contender<'a> {
    tenant: &'a str,
    /// By the first request's place in line. Each has what that one lacks, and those behind it.
    heads: BTreeMap<(u8, Ticket), (u32, btree_set::Iter<'a, Ticket>)>,
    /// The quota alone stopped a request. Smaller ones behind it must not use up what comes free.
    is_saving_quota: bool,
}

impl<'a> Contender<'a> {
    fn new(tenant: &'a str, line: &'a Line, waiting: &Waiting) -> Self {
        let mut contender = Self { tenant, heads: BTreeMap::new(), is_saving_quota: false };
        for lane in line.lanes.values().map(BTreeSet::iter) {
            contender.bring_forward(lane, waiting);
        }
        contender
    }

    fn bring_forward(&mut self, mut lane: btree_set::Iter<'a, Ticket>, waiting: &Waiting) {
        let Some(&ticket) = lane.next() else { return };
        let waiter = waiting.waiter(ticket);
        let order = match waiter.lane.priority {
            Priority::High => 0,
            Priority::Normal => 1,
            Priority::Low => 2,
        };
        self.heads.insert((order, ticket), (waiter.count, lane));
    }

    fn turn(&self, index: usize, ledger: &Ledger) -> Option<Reverse<(u64, Ticket, usize)>> {
        let (&(_, first), _) = self.heads.first_key_value()?;
        Some(Reverse((ledger.sandboxes(self.tenant), first, index)))
    }

    fn take_seat(
        &mut self,
        waiting: &Waiting,
        room: &mut Room,
        ledger: &mut Ledger,
    ) -> Option<(Ticket, String)> {
        loop {
            let (place @ (_, ticket), (lacking, behind)) = self.heads.pop_first()?;
            let waiter = waiting.waiter(ticket);
            let (priority, resources) = (waiter.lane.priority, waiter.lane.needs.resources);
            // High priority never waits in line for quota: a small grader may be what frees it.
            if self.is_saving_quota && priority != Priority::High {
                return None;
            }
            let Some(node) = room.best_for(waiter) else { continue };
            if !ledger.allows(self.tenant, resources, priority) {
                self.is_saving_quota = true;
                continue;
            }
            node.granted += 1;
            ledger.charge(self.tenant, amount_of(resources, 1));
            match lacking {
                1 => self.bring_forward(behind, waiting),
                _ => drop(self.heads.insert(place, (lacking - 1, behind))),
            }
            return Some((ticket, node.info.id.clone()));
        }
    }
}
