//! The nodes, as the records and their own reports show them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use coppice_proto::{
    Reason,
    internal::{NodeStatus, PlaceRequest, Platform, Usage},
    refusals::node_unreachable,
    v1::{NodeInfo, Priority},
};
use tokio::time::Instant;
use tonic::Result;

use super::{
    fit::Needs,
    quota::{Ledger, reported},
};

/// A node that has not reported for this long gets no work.
pub const SILENCE: Duration = Duration::from_secs(3);
/// How long a registered node's first report is waited for.
pub const GRACE: Duration = Duration::from_secs(2);
/// A node that has the layers wins until another has this many times its room.
const MAKER_WEIGHT: u64 = 4;
const CACHE_WEIGHT: u64 = 2;

/// Where a request's layers are.
#[derive(Clone, Copy, PartialEq)]
pub enum Layers {
    Stored,
    /// Any other node would have to wait for an upload, so theirs wins while it has room.
    NodeLocal,
}

#[derive(Default)]
pub struct Fleet {
    /// Those that have reported. A report may arrive before its registration is seen.
    pub nodes: BTreeMap<String, Node>,
    registered: HashSet<String>,
    drained: HashSet<String>,
    /// Registered nodes that have yet to report, and until when they are waited for.
    awaited: HashMap<String, Instant>,
}

pub struct Node {
    pub info: NodeInfo,
    /// Seats in grants that it has not claimed yet.
    pub granted: u32,
    platform: Platform,
    reserve: u32,
    usage: BTreeMap<String, Usage>,
    cached: HashSet<String>,
    heard: Instant,
    is_registered: bool,
}

impl Node {
    pub fn is_live(&self, now: Instant) -> bool {
        self.is_registered && now < self.heard + SILENCE
    }

    pub fn free(&self, priority: Priority) -> u32 {
        let reserve = if priority == Priority::High { self.reserve } else { 0 };
        self.info.room.saturating_add(reserve).saturating_sub(self.granted)
    }

    pub fn takes(&self, needs: &Needs) -> bool {
        let is_open = needs.pinned_to.as_ref().map_or(!self.info.drained, |id| *id == self.info.id);
        is_open && self.fits(needs)
    }

    /// Higher is better. The reserve is used last, and then memory that the guest could outgrow.
    pub fn rank(&self, request: &PlaceRequest, layers: Layers) -> impl Ord + use<> {
        let is_maker = self.info.id == request.preferred_node_id;
        let weight = if is_maker {
            MAKER_WEIGHT
        } else if self.cached.contains(&request.snapshot_id) {
            CACHE_WEIGHT
        } else {
            1
        };
        let room = u64::from(self.free(Priority::Normal));
        let wanted_mib = request.resources.map_or(0, |it| it.memory_mib);
        let is_roomy = self.info.available_memory_mib >= wanted_mib;
        (room > 0, is_maker && layers == Layers::NodeLocal, is_roomy, room * weight, weight)
    }

    fn fits(&self, needs: &Needs) -> bool {
        needs.are_met_by(self.info.largest.unwrap_or_default(), &self.platform)
    }

    fn refund(&self, ledger: &mut Ledger) {
        self.usage.iter().for_each(|(tenant, usage)| ledger.refund(tenant, reported(usage)));
    }
}

impl Fleet {
    /// Returns whether that changes what could ever fit.
    pub fn report(&mut self, status: NodeStatus, ledger: &mut Ledger, now: Instant) -> bool {
        let mut info = status.info.unwrap_or_default();
        let earlier = self.nodes.remove(&info.id);
        earlier.iter().for_each(|earlier| earlier.refund(ledger));
        status.usage.iter().for_each(|(tenant, usage)| ledger.charge(tenant, reported(usage)));
        self.awaited.remove(&info.id);
        info.drained = self.drained.contains(&info.id);
        let node = Node {
            is_registered: self.registered.contains(&info.id),
            info,
            granted: earlier.as_ref().map_or(0, |earlier| earlier.granted),
            platform: status.platform.unwrap_or_default(),
            reserve: status.reserve,
            usage: status.usage,
            cached: status.cached_snapshots.into_iter().collect(),
            heard: now,
        };
        let is_new = earlier.is_none_or(|it| {
            (it.info.largest, &it.platform) != (node.info.largest, &node.platform)
        });
        self.nodes.insert(node.info.id.clone(), node);
        is_new
    }

    pub fn set_registered(&mut self, id: &str, is_registered: bool, now: Instant) {
        let is_new = is_registered && self.registered.insert(id.into());
        if !is_registered {
            self.registered.remove(id);
            self.awaited.remove(id);
        }
        match self.nodes.get_mut(id) {
            Some(node) => node.is_registered = is_registered,
            None if is_new => drop(self.awaited.insert(id.into(), now + GRACE)),
            None => {}
        }
    }

    pub fn set_drained(&mut self, id: &str, is_drained: bool) {
        match is_drained {
            true => self.drained.insert(id.into()),
            false => self.drained.remove(id),
        };
        if let Some(node) = self.nodes.get_mut(id) {
            node.info.drained = is_drained;
        }
    }

    pub fn registered(&self) -> &HashSet<String> {
        &self.registered
    }

    pub fn drained(&self) -> &HashSet<String> {
        &self.drained
    }

    /// Forgets nodes that are gone, and stops waiting for late ones. Returns whether any was late.
    pub fn age(&mut self, ledger: &mut Ledger, now: Instant) -> bool {
        self.nodes.retain(|_, node| {
            let stays = node.is_registered || node.granted > 0 || now < node.heard + SILENCE;
            if !stays {
                node.refund(ledger);
            }
            stays
        });
        let awaited = self.awaited.len();
        self.awaited.retain(|_, until| now < *until);
        self.awaited.len() < awaited
    }

    /// While this is set, some room and usage are unknown.
    pub fn awaited_until(&self) -> Option<Instant> {
        self.awaited.values().min().copied()
    }

    /// Fails if waiting would be in vain. Drained and silent nodes may come back, so they count.
    pub fn judge(&self, needs: &Needs) -> Result<()> {
        let candidates = || -> Box<dyn Iterator<Item = &Node>> {
            match &needs.pinned_to {
                Some(id) => Box::new(self.nodes.get(id).into_iter()),
                None => Box::new(self.nodes.values().filter(|node| node.is_registered)),
            }
        };
        match &needs.pinned_to {
            Some(id) if !self.registered.contains(id) => return Err(node_unreachable(id)),
            None if !self.awaited.is_empty() => return Ok(()),
            _ => {}
        }
        if candidates().next().is_none() || candidates().any(|node| node.fits(needs)) {
            return Ok(());
        }
        Err(needs.refusal(candidates().map(|node| node.info.largest.unwrap_or_default())))
    }

    /// The best node, whether or not it has room.
    pub fn place(&self, request: &PlaceRequest, now: Instant) -> Result<String> {
        let needs = Needs::of(request);
        self.judge(&needs)?;
        let usable = self.nodes.values().filter(|node| node.is_live(now) && node.takes(&needs));
        let none =
            || Reason::Unavailable.error("no node that could do it is in reach and undrained");
        Ok(usable
            .max_by_key(|node| node.rank(request, Layers::Stored))
            .ok_or_else(none)?
            .info
            .id
            .clone())
    }

    pub fn describe(&self, now: Instant) -> Vec<NodeInfo> {
        let describe = |node: &Node| {
            let room = if node.is_live(now) { node.free(Priority::Normal) } else { 0 };
            NodeInfo { room, ..node.info.clone() }
        };
        self.nodes.values().filter(|node| node.is_registered).map(describe).collect()
    }
}
