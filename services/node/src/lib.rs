//! Owns the sandboxes of one machine.
//!
//! `guest` holds the two primitives, restore and capture. `sandbox` gives each sandbox one task
//! that applies them in a legal order, and `templates` does ahead of time what it can.

mod admission;
mod guest;
mod hypervisor;
mod images;
mod janitor;
mod launch;
mod pace;
mod route;
mod sandbox;
mod service;
mod slots;
mod snapshot;
mod templates;

use std::{path::PathBuf, sync::Arc, time::Duration};

use coppice_net::Egress;
use coppice_proto::{
    Link, OrInternal, Reason,
    internal::{
        NodeStatus, catalog_client::CatalogClient, disk_server_client::DiskServerClient,
        layer_store_client::LayerStoreClient, node_server::NodeServer,
        scheduler_client::SchedulerClient,
    },
    v1::NodeInfo,
};
use coppice_records::Records;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Result, service::Routes};

use crate::{
    admission::Admission, images::Images, pace::Pace, sandbox::Owners, slots::Slots,
    templates::Templates,
};
pub use hypervisor::Hypervisor;

const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Config {
    pub id: String,
    pub records: Records,
    pub scheduler: Link,
    pub snapshotd: Link,
    pub disk_server: Link,
    /// Where the disk server has mounted its files.
    pub files: PathBuf,
    /// On disk, for archives while they are imported.
    pub scratch: PathBuf,
    /// Only for reporting.
    pub disk_front_end: String,
    pub hypervisor: Hypervisor,
    pub egress: Egress,
    pub max_sandboxes: u32,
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
    admission: Admission,
    pace: Pace,
    slots: Slots,
    templates: Templates,
    images: Images,
    owners: Owners,
    /// Work that must finish even if its caller hangs up.
    tasks: TaskTracker,
    stopping: CancellationToken,
    lost_in_stopping: Mutex<Vec<String>>,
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
        let node = Self(Arc::new(Parts {
            admission: Admission::new(config.max_sandboxes)?,
            images: Images::new(config.egress.clone()),
            config,
            pace: Pace::new(),
            slots: Slots::default(),
            templates: Templates::default(),
            owners: Owners::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            lost_in_stopping: Mutex::default(),
        }));
        node.recover().await?;
        node.report().await?;
        node.repeat(HEARTBEAT, |node| async move { node.report().await });
        node.repeat(janitor::INTERVAL, |node| async move { node.sweep().await });
        node.tasks.spawn(node.clone().keep_spare_slots());
        node.tasks.spawn(node.clone().keep_warm_guests());
        Ok(node)
    }

    pub fn link(&self) -> Link {
        let routes = Routes::new(NodeServer::new(self.clone()));
        Link::new(coppice_relay::add_to(routes, self.clone()).prepare())
    }

    /// Pauses every running sandbox, and returns once no VM is left. Gives the ids of those that
    /// could not be paused.
    pub async fn stop(&self) -> Vec<String> {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.lost_in_stopping.lock().clone()
    }

    async fn report(&self) -> Result<()> {
        let Hypervisor { launcher, reason } = &self.config.hypervisor;
        let platform = launcher.platform();
        let info = NodeInfo {
            id: self.config.id.clone(),
            hypervisor: platform.hypervisor.clone(),
            hypervisor_version: platform.hypervisor_version.clone(),
            hypervisor_reason: reason.clone(),
            disk_front_end: self.config.disk_front_end.clone(),
            largest: Some(self.admission.largest),
            running_sandboxes: self.admission.running(),
            room: self.admission.room()?,
        };
        let status = NodeStatus { info: Some(info), platform: Some(platform) };
        SchedulerClient::new(self.config.scheduler.clone()).report(status).await.map(drop)
    }

    fn repeat<F>(&self, interval: Duration, chore: fn(Self) -> F)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let node = self.clone();
        self.tasks.spawn(async move {
            while node.stopping.run_until_cancelled(tokio::time::sleep(interval)).await.is_some() {
                if let Err(error) = chore(node.clone()).await {
                    tracing::warn!("{}", error.message());
                }
            }
        });
    }

    /// Runs `work` to its end even if the caller hangs up.
    async fn detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.must_be_open()?;
        self.tasks.spawn(work).await.or_internal("running a task")?
    }

    fn must_be_open(&self) -> Result<()> {
        if self.stopping.is_cancelled() {
            return Err(Reason::Unavailable.error("the node is shutting down"));
        }
        Ok(())
    }

    fn records(&self) -> &Records {
        &self.config.records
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
