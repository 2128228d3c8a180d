//! What several topics need.

use std::time::Duration;

use coppice_client::{Client, Sandbox};
use coppice_tests::{Cluster, Party, eventually};

/// A service's registration lapses after this long without etcd.
pub const REGISTRATION_TTL: Duration = Duration::from_secs(10);

/// The same sandbox, through a client that repeats nothing.
pub fn impatient(sandbox: &Sandbox) -> Sandbox {
    sandbox.client().with_patience(Duration::ZERO).sandbox(sandbox.id())
}

pub async fn until_nodes(client: &Client, count: usize) {
    let listed = async || client.describe().await.is_ok_and(|it| it.nodes.len() == count);
    eventually(&format!("{count} nodes are listed"), listed).await;
}

pub fn vms_on(cluster: &Cluster, node: Party) -> usize {
    cluster.footprint(node).hypervisors().len()
}
