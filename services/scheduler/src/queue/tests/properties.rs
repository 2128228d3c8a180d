//! Random histories, against honest nodes that admit whatever they are granted.

use std::collections::HashMap;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;
use crate::queue::GRANT_LIFE;

const NODES: [&str; 3] = ["x", "y", "z"];
const TENANTS: [&str; 3] = ["a", "b", "c"];
const SEATS: u32 = 5;
const RESERVE: u32 = 1;
/// Of tenant "a". One is held back.
const QUOTA: u32 = 4;

#[derive(Clone, Debug)]
enum Event {
    Ask { tenant: usize, count: u32, priority: i32, pinned: Option<usize>, wait: u64 },
    Cancel(usize),
    Claim(usize),
    Lose(usize),
    End(usize),
    Drain(usize, bool),
    Pass(u64),
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let ask = (0..3usize, 1..7u32, 0..3, proptest::option::weighted(0.3, 0..3usize), 0..20u64);
    let event = prop_oneof![
        4 => ask.prop_map(|(tenant, count, priority, pinned, wait)| {
            Event::Ask { tenant, count, priority, pinned, wait }
        }),
        1 => (0..99usize).prop_map(Event::Cancel),
        4 => (0..99usize).prop_map(Event::Claim),
        1 => (0..99usize).prop_map(Event::Lose),
        4 => (0..99usize).prop_map(Event::End),
        1 => (0..3usize, any::<bool>()).prop_map(|(node, drained)| Event::Drain(node, drained)),
        1 => (1..4u64).prop_map(Event::Pass),
    ];
    vec(event, 0..80)
}

#[derive(Clone)]
struct Asked {
    tenant: usize,
    lacks: u32,
    is_high: bool,
    rank: (i32, Ticket),
    pinned: Option<usize>,
    deadline: Instant,
}

struct Model {
    bench: Bench,
    waiting: BTreeMap<Ticket, Asked>,
    /// Tenant, node, grant and when it expires.
    granted: Vec<(usize, usize, Grant, Instant)>,
    /// Tenant and node.
    running: Vec<(usize, usize)>,
    drained: [bool; 3],
}

fn take<T>(from: &mut Vec<T>, index: usize) -> Option<T> {
    (!from.is_empty()).then(|| from.remove(index % from.len()))
}

impl Model {
    fn apply(&mut self, event: Event) {
        let mut claimed_grants = Vec::new();
        match event {
            Event::Ask { tenant, count, priority, pinned, wait } => {
                let level = [Priority::High, Priority::Normal, Priority::Low][priority as usize];
                let asking = ask(TENANTS[tenant], count).at(level).waiting(wait);
                let asking = pinned.into_iter().fold(asking, |it, node| it.pinned(NODES[node]));
                let ticket = self.bench.ask(asking).unwrap();
                let (is_high, rank) = (priority == 0, (priority, ticket));
                let deadline = self.bench.now + Duration::from_secs(wait);
                self.waiting.insert(
                    ticket,
                    Asked { tenant, lacks: count, is_high, rank, pinned, deadline },
                );
            }
            Event::Cancel(index) => {
                let ticket = take(&mut self.waiting.keys().copied().collect(), index).unwrap_or(0);
                self.waiting.remove(&ticket);
                self.bench.queue.cancel(ticket);
            }
            Event::Claim(index) => {
                if let Some((tenant, node, grant, _)) = take(&mut self.granted, index) {
                    self.running.extend(vec![(tenant, node); grant.count as usize]);
                    claimed_grants.push(grant.id);
                }
            }
            Event::Lose(index) => {
                take(&mut self.granted, index).inspect(|it| self.bench.queue.release(&it.2.id));
            }
            Event::End(index) => _ = take(&mut self.running, index),
            Event::Drain(node, is_drained) => {
                self.drained[node] = is_drained;
                self.bench.queue.set_drained(NODES[node], is_drained);
            }
            Event::Pass(seconds) => self.bench.now += Duration::from_secs(seconds),
        }
        self.granted.retain(|(.., expires)| *expires > self.bench.now);
        for (index, id) in NODES.iter().enumerate() {
            let of =
                |tenant| self.running.iter().filter(|&&it| it == (tenant, index)).count() as u32;
            let usage = (0..3).flat_map(|tenant| running(TENANTS[tenant], of(tenant))).collect();
            let free = SEATS - (0..3).map(of).sum::<u32>();
            let (reserve, claimed_grants) = (free.min(RESERVE), claimed_grants.clone());
            self.bench.report(NodeStatus {
                usage,
                reserve,
                claimed_grants,
                ..node(id, free - reserve)
            });
        }
    }

    fn taken(&self, counts: impl Fn(usize, usize) -> bool) -> u32 {
        let granted = self.granted.iter().map(|(tenant, node, it, _)| (*tenant, *node, it.count));
        let all = self.running.iter().map(|&(tenant, node)| (tenant, node, 1)).chain(granted);
        all.filter(|&(tenant, node, _)| counts(tenant, node)).map(|(.., count)| count).sum()
    }

    fn may_use(&self, asked: &Asked, node: usize) -> bool {
        asked.pinned.map_or(!self.drained[node], |pinned| pinned == node)
    }

    fn has_room(&self, asked: &Asked, node: usize) -> bool {
        let held_back = u32::from(!asked.is_high);
        self.may_use(asked, node)
            && self.taken(|_, it| it == node) + held_back * RESERVE < SEATS
            && (asked.tenant != 0 || self.taken(|tenant, _| tenant == 0) + held_back < QUOTA)
    }

    fn advance(&mut self) {
        let now = self.bench.now;
        let (mut served, mut late) = (Vec::new(), Vec::new());
        let had_room: HashMap<_, _> = (self.waiting.iter())
            .map(|(ticket, asked)| (*ticket, [0, 1, 2].map(|node| self.has_room(asked, node))))
            .collect();
        for (ticket, outcome) in self.bench.queue.advance(now) {
            let Ok(grant) = outcome else {
                late.push(ticket);
                continue;
            };
            let node = NODES.iter().position(|id| *id == grant.node_id).unwrap();
            assert!(had_room[&ticket][node] && grant.count > 0);
            let asked = self.waiting.get_mut(&ticket).unwrap();
            asked.lacks = asked.lacks.checked_sub(grant.count).expect("it got more than it asked");
            served.push((asked.clone(), node));
            self.granted.push((asked.tenant, node, grant, now + GRANT_LIFE));
        }
        self.waiting.retain(|_, asked| asked.lacks > 0);
        assert!((0..3).all(|node| self.taken(|_, it| it == node) <= SEATS));
        assert!(self.taken(|tenant, _| tenant == 0) <= QUOTA);
        for (ticket, asked) in &self.waiting {
            assert!(!(0..3).any(|node| self.has_room(asked, node)), "room is left idle");
            assert_eq!(late.contains(ticket), asked.deadline <= now);
            let could_have_had = |(rival, node): &(Asked, usize)| {
                self.may_use(asked, *node) && (asked.is_high || !rival.is_high)
            };
            for (rival, _) in served.iter().filter(|it| could_have_had(it)) {
                let used = |asked: &Asked| self.taken(|tenant, _| tenant == asked.tenant);
                if rival.tenant == asked.tenant {
                    assert!(rival.rank <= asked.rank, "it was overtaken");
                } else if asked.tenant != 0 && served.iter().all(could_have_had) {
                    assert!(used(rival) <= used(asked) + 1, "a tenant with more came first");
                }
            }
        }
        self.waiting.retain(|ticket, _| !late.contains(ticket));
        let lacking: u64 = self.waiting.values().map(|asked| u64::from(asked.lacks)).sum();
        assert_eq!(self.bench.queue.waiting().sandboxes(), lacking);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_history_overbooks_idles_cheats_or_leaks(events in events()) {
        let mut bench = Bench::with(NODES.map(|id| node(id, 0)));
        bench.limit(TENANTS[0], QUOTA, 0);
        let (waiting, granted, running, drained) = Default::default();
        let mut model = Model { bench, waiting, granted, running, drained };
        for event in events {
            model.apply(event);
            model.advance();
        }
        while !model.waiting.is_empty() {
            model.apply(Event::Cancel(0));
        }
        model.running.clear();
        model.apply(Event::Pass(GRANT_LIFE.as_secs()));
        model.advance();
        let Bench { queue, .. } = model.bench;
        assert!(queue.grants.is_empty() && queue.expiries.is_empty());
        assert!(queue.waiting.lines().is_empty() && queue.next_due().is_none());
        assert!(queue.fleet.nodes.values().all(|node| node.granted == 0));
        assert!(TENANTS.iter().all(|tenant| queue.ledger.sandboxes(tenant) == 0));
    }
}
