use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::recent::Recent;
use crate::rules::Domain;

/// How long an answer ties a name to an address. Programs keep answers far past their TTL.
pub const REMEMBERED_FOR: Duration = Duration::from_secs(3600);
const ADDRESSES: usize = 8192;
const NAMES_PER_ADDRESS: usize = 16;

/// The node's name servers, and what they lately told any sandbox. A forked or resumed guest
/// acts on answers that came through another namespace, so these outlive namespaces.
pub struct Directory {
    pub(super) servers: Vec<SocketAddr>,
    names: Mutex<Recent<Ipv4Addr, Vec<(Domain, Instant)>>>,
}

impl Directory {
    pub fn new(servers: Vec<SocketAddr>) -> Self {
        Self { servers, names: Mutex::new(Recent::new(ADDRESSES)) }
    }

    pub(super) fn record(&self, name: &Domain, addresses: &[Ipv4Addr]) {
        let mut all = self.names.lock();
        for address in addresses {
            let mut names = all.remove(address).unwrap_or_default();
            names.retain(|(known, _)| known != name);
            names.truncate(NAMES_PER_ADDRESS - 1);
            names.insert(0, (name.clone(), Instant::now()));
            all.insert(*address, names);
        }
    }

    pub(super) fn names_of(&self, address: Ipv4Addr) -> Vec<Domain> {
        let all = self.names.lock();
        let names = all.get(&address).into_iter().flatten();
        let current = names.filter(|(_, learnt)| learnt.elapsed() < REMEMBERED_FOR);
        current.map(|(name, _)| name.clone()).collect()
    }
}
