//! Owns the sandboxes of one machine.
//!
//! `guest` holds the two primitives, restore and capture. `sandbox` gives each sandbox one task
//! that applies them in a legal order, and `templates` does ahead of time what it can.

mod admission;
mod demand;
mod guest;
mod images;
mod janitor;
mod launch;
mod machine;
mod memory;
mod origin;
mod pace;
mod pressure;
mod route;
mod sandbox;
mod service;
mod slots;
mod snapshot;
mod standing;
mod templates;

use std::{path::PathBuf, sync::Arc};

use coppice_events::Log;
use coppice_net::Egress;
use coppice_peers::Membership;
use coppice_proto::{
    Link, OrInternal, Reason, Role,
    internal::{
        KeeperInfo, Platform, Registration, catalog_client::CatalogClient,
        disk_server_client::DiskServerClient, keeper_client::KeeperClient,
        layer_store_client::LayerStoreClient, node_server::NodeServer,
    },
};
use coppice_records::Records;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Result, service::Routes};
use tracing::Instrument;

use crate::{
    admission::Admission,
    images::Images,
    pace::Pace,
    sandbox::{Orphans, Owners},
    slots::Slots,
    standing::Standing,
    templates::Templates,
};
pub use slots::FIRST_UID;

pub struct Config {
    pub id: String,
    /// Where other services call it.
    pub address: String,
    pub records: Records,
    pub events: Log,
    pub scheduler: Link,
    pub snapshotd: Link,
    pub disk_server: Link,
    pub keeper: Link,
    /// What the latest keeper said of itself. The node adopts the first one's machines.
    pub keeper_info: watch::Receiver<KeeperInfo>,
    /// On disk, for archives while they are imported.
    pub scratch: PathBuf,
    pub egress: Egress,
    pub max_sandboxes: u32,
    /// For all VMs together. `None`: the host's memory.
    pub memory_budget_mib: Option<u32>,
    /// How many times the budget the guests' sizes may add up to.
    pub overcommit: u32,
    /// Started hypervisors to keep waiting.
    pub spare_vms: usize,
    /// Restored guests to keep waiting for each template in use.
    pub warm_guests: usize,
}

#[derive(Clone)]
pub struct Node(Arc<Parts>);

/// What every task of a node shares.
pub struct Parts {
    config: Config,
    membership: Membership,
    standing: Standing,
    admission: Admission,
    pace: Pace,
    slots: Slots,
    templates: Templates,
    images: Images,
    owners: Owners,
    orphans: Orphans,
    /// Work that must finish even if its caller hangs up.
    tasks: TaskTracker,
    stopping: CancellationToken,
    left_running: Mutex<Vec<String>>,
}

impl std::ops::Deref for Node {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}

impl Node {
    /// Settles what an earlier run left behind, and reports for work.
    pub async fn start(config: Config) -> Result<Self> {
        let me = Registration { id: config.id.clone(), address: config.address.clone() };
        let orphans = Orphans::new(&config.keeper_info.borrow().machines);
        let node = Self(Arc::new(Parts {
            orphans,
            membership: coppice_peers::join(&config.records, Role::Node, me).await?,
            standing: Standing::default(),
            admission: Admission::new(&config)?,
            images: Images::new(config.egress.clone()),
            slots: Slots::new(config.spare_vms),
            config,
            pace: Pace::new(),
            templates: Templates::default(),
            owners: Owners::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            left_running: Mutex::default(),
        }));
        node.recover().await?;
        tokio::spawn(node.clone().keep_registered());
        node.tasks.spawn(node.clone().keep_reporting());
        node.tasks.spawn(node.clone().keep_tidy());
        node.tasks.spawn(node.clone().keep_within_budget());
        for _ in 0..node.pace.fillers() {
            node.tasks.spawn(node.clone().keep_spare_slots());
            node.tasks.spawn(node.clone().keep_warm_guests());
        }
        Ok(node)
    }

    pub fn routes(&self) -> Routes {
        let routes = Routes::new(NodeServer::new(self.clone()));
        coppice_relay::add_to(routes, self.clone())
    }

    /// Puts every running sandbox to sleep, and gives the ids of those that could not be stored.
    /// These run on in the keeper.
    pub async fn stop(&self) -> Vec<String> {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.membership.leave().await;
        self.left_running.lock().clone()
    }

    fn empty_pools(&self) {
        self.shrink_slots(|_| 0);
        self.shrink_warm_pools(|_| 0);
    }

    /// Runs `work` to its end even if the caller hangs up.
    async fn detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.must_be_open()?;
        self.tasks.spawn(work.in_current_span()).await.or_internal("running a task")?
    }

    /// A seat for the node's own work.
    async fn wait_for_seat(&self) -> Result<admission::Seat> {
        let seat = self.stopping.run_until_cancelled(self.admission.wait_for_seat()).await;
        seat.unwrap_or_else(|| Err(shutting_down()))
    }

    fn must_be_open(&self) -> Result<()> {
        if self.stopping.is_cancelled() { Err(shutting_down()) } else { Ok(()) }
    }

    fn records(&self) -> &Records {
        &self.config.records
    }

    fn platform(&self) -> Platform {
        self.config.keeper_info.borrow().platform.clone().unwrap_or_default()
    }

    fn keeper(&self) -> KeeperClient<Link> {
        KeeperClient::new(self.config.keeper.clone())
    }

    fn disk_server(&self) -> DiskServerClient<Link> {
        DiskServerClient::new(self.config.disk_server.clone())
    }

    fn catalog(&self) -> CatalogClient<Link> {
        CatalogClient::new(self.config.snapshotd.clone())
    }

    fn layer_store(&self) -> LayerStoreClient<Link> {
        LayerStoreClient::new(self.config.snapshotd.clone())
    }
}

fn shutting_down() -> tonic::Status {
    Reason::Unavailable.error("the node is shutting down")
}
