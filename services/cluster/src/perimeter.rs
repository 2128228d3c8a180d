//! Keeps guests and image pulls away from the cluster's own machines. Private addresses are closed
//! anyway, so this matters where a cluster has public ones, or the operator opened its block.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

use anyhow::Result;
use coppice_net::{Egress, EgressConfig, Opening};
use coppice_proto::internal::Registration;
use coppice_records::{Mirror, keys};
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use crate::{
    config::{Config, NameServer, Parsed},
    hosts,
    member::Member,
    patience::wait_for,
};

/// Names may come to mean other addresses.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(60);
/// Neither a failed lookup nor a lapsed registration opens an address for this long.
const MEMORY: Duration = Duration::from_secs(24 * 60 * 60);
/// Gathers a burst of registrations into one pass.
const PAUSE: Duration = Duration::from_millis(500);

pub async fn egress(
    config: &Config,
    member: &Member,
    allow_private: &[Parsed<Opening>],
    dns_server: &[Parsed<NameServer>],
) -> Result<Egress> {
    let egress = Egress::new(EgressConfig {
        allow_private: allow_private.iter().map(|it| it.0.clone()).collect(),
        dns_server: dns_server.iter().map(|it| it.0.0).collect(),
    })?;
    let services = keys::services();
    let services = wait_for("etcd", || member.records.mirror(&services)).await?;
    let mut changes = services.changes();
    let mut fence = Fence { fixed: config.endpoints(), services, last_seen: HashMap::new() };
    egress.close(fence.addresses().await);
    let guarded = egress.clone();
    tokio::spawn(async move {
        loop {
            let _ = timeout(LOOKUP_INTERVAL, changes.next()).await;
            while changes.try_next().is_some() {}
            guarded.close(fence.addresses().await);
            sleep(PAUSE).await;
        }
    });
    Ok(egress)
}

struct Fence {
    fixed: Vec<String>,
    services: Mirror<Registration>,
    last_seen: HashMap<Ipv4Addr, Instant>,
}

impl Fence {
    async fn addresses(&mut self) -> HashSet<Ipv4Addr> {
        let services = self.services.values();
        let endpoints = services.iter().map(|it| &it.value.address).chain(&self.fixed);
        let found = join_all(endpoints.map(|endpoint| hosts::resolve(endpoint))).await;
        for address in found.into_iter().flatten() {
            if let IpAddr::V4(address) = address {
                self.last_seen.insert(address, Instant::now());
            }
        }
        self.last_seen.retain(|_, seen| seen.elapsed() < MEMORY);
        self.last_seen.keys().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use coppice_proto::Role;
    use coppice_records::Records;

    use super::*;

    #[tokio::test]
    async fn a_services_address_is_closed_once_it_joins_and_stays_so_when_it_drops_out() {
        let directory = tempfile::tempdir().unwrap();
        let records = Records::open(&directory.path().join("records")).unwrap();
        let services = records.mirror(&keys::services()).await.unwrap();
        let fixed = vec!["https://127.0.0.2:2379".into()];
        let mut fence = Fence { fixed, services: services.clone(), last_seen: HashMap::new() };
        let [etcd, node] = [2, 3].map(|last| Ipv4Addr::new(127, 0, 0, last));
        assert_eq!(fence.addresses().await, [etcd].into());

        let me = Registration { id: "a".into(), address: format!("{node}:7713") };
        let membership = coppice_peers::join(&records, Role::Node, me).await.unwrap();
        services.caught_up().await.unwrap();
        assert_eq!(fence.addresses().await, [etcd, node].into());
        membership.leave().await;
        services.caught_up().await.unwrap();
        assert_eq!(fence.addresses().await, [etcd, node].into());
    }
}
