mod examples;
mod properties;

use std::{collections::BTreeMap, time::Duration};

use coppice_proto::{
    Reason,
    internal::{AdmitRequest, Grant, NodeStatus, PlaceRequest, Platform, Usage},
    time,
    v1::{NodeInfo, Priority, Queueing, Quota, Resources},
};
use tokio::time::Instant;

use super::{Layers, Queue, Ticket, fit::SMALLEST};

/// A queue, and a clock that moves only when told to.
struct Bench {
    queue: Queue,
    now: Instant,
}

impl Bench {
    fn with(nodes: impl IntoIterator<Item = NodeStatus>) -> Self {
        let mut bench = Self { queue: Queue::default(), now: Instant::now() };
        for node in nodes {
            bench.register(&node.info.as_ref().unwrap().id);
            bench.report(node);
        }
        bench
    }

    fn register(&mut self, id: &str) {
        self.queue.set_registered(id, true, self.now);
    }

    fn report(&mut self, status: NodeStatus) {
        self.queue.report(status, self.now);
    }

    fn limit(&mut self, tenant: &str, sandboxes: u32, memory_mib: u64) {
        self.queue.set_quota(&Quota { tenant: tenant.into(), sandboxes, cpus: 0, memory_mib });
    }

    fn ask(&mut self, Ask(request, layers): Ask) -> Result<Ticket, Reason> {
        self.queue.submit(request, layers, self.now).map_err(|error| Reason::of(&error).unwrap())
    }

    fn asks(&mut self, asks: impl IntoIterator<Item = Ask>) {
        asks.into_iter().for_each(|ask| _ = self.ask(ask).unwrap());
    }

    /// Each outcome as `ticket:node*count` or `ticket:REASON`.
    fn advance(&mut self) -> String {
        let show = |(ticket, outcome): (Ticket, tonic::Result<Grant>)| match outcome {
            Ok(grant) => format!("{ticket}:{}*{}", grant.node_id, grant.count),
            Err(error) => format!("{ticket}:{}", Reason::of(&error).unwrap().name()),
        };
        self.queue.advance(self.now).into_iter().map(show).collect::<Vec<_>>().join(" ")
    }
}

fn platform(hypervisor: &str) -> Option<Platform> {
    Some(Platform { hypervisor: hypervisor.into(), ..Platform::default() })
}

fn node(id: &str, room: u32) -> NodeStatus {
    let largest = Some(Resources { memory_mib: 4096, ..SMALLEST });
    let info = NodeInfo { id: id.into(), room, largest, ..NodeInfo::default() };
    NodeStatus { info: Some(info), platform: platform("firecracker"), ..NodeStatus::default() }
}

fn running(tenant: &str, sandboxes: u32) -> BTreeMap<String, Usage> {
    let memory_mib = u64::from(sandboxes * SMALLEST.memory_mib);
    [(tenant.into(), Usage { sandboxes, cpus: sandboxes, memory_mib })].into()
}

#[derive(Clone)]
struct Ask(AdmitRequest, Layers);

fn ask(tenant: &str, count: u32) -> Ask {
    Ask(AdmitRequest { tenant: tenant.into(), count, ..AdmitRequest::default() }, Layers::Stored)
}

impl Ask {
    fn place(mut self, change: impl FnOnce(&mut PlaceRequest)) -> Self {
        change(self.0.place.get_or_insert_default());
        self
    }

    fn memory(self, memory_mib: u32) -> Self {
        self.place(|it| it.resources = Some(Resources { memory_mib, ..SMALLEST }))
    }

    fn preferring(self, node: &str) -> Self {
        self.place(|it| it.preferred_node_id = node.into())
    }

    fn pinned(self, node: &str) -> Self {
        self.preferring(node).place(|it| it.pinned = true)
    }

    fn queueing(mut self, change: impl FnOnce(&mut Queueing)) -> Self {
        change(self.0.queueing.get_or_insert_default());
        self
    }

    fn at(self, priority: Priority) -> Self {
        self.queueing(|it| it.set_priority(priority))
    }

    fn waiting(self, seconds: u64) -> Self {
        self.queueing(|it| it.max_wait = Some(time::span(Duration::from_secs(seconds))))
    }
}
