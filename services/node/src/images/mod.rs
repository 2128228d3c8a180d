//! Images and root filesystems become disk-only snapshots. A builder VM unpacks them, so the host
//! never does.

mod convert;
mod foreign;
mod import;
mod pull;
mod turns;

use coppice_net::Egress;
use coppice_oci::Registries;
use coppice_proto::{
    internal::{GuestDefaults, SnapshotRecord},
    v1::{PullProgress, Resources, Snapshot},
};
use tokio::sync::watch;

use crate::{Node, guest::Captured};

pub struct Images {
    registries: Registries,
    turns: turns::Turns,
}

impl Images {
    pub fn new(egress: Egress) -> Self {
        Self { registries: Registries::new(egress), turns: turns::Turns::default() }
    }
}

/// The snapshot that an image is to become.
struct Order {
    tenant: String,
    snapshot: Snapshot,
    resources: Resources,
    progress: watch::Sender<PullProgress>,
}

impl Order {
    /// A tar's headers and padding make it larger than its files, but not twice as large.
    fn most_tar_bytes(&self) -> u64 {
        (u64::from(self.resources.disk_mib) << 20) * 2
    }

    fn record(&self, node: &Node, captured: Captured, defaults: GuestDefaults) -> SnapshotRecord {
        node.describe(self.snapshot.clone(), captured, self.tenant.clone(), Some(defaults))
    }
}
