//! Holds a node's VMs and their volumes. It knows nothing of records, networks or callers, so it
//! has little reason to fail, and the node service can restart under it.

mod handle;
mod machine;
mod read_ahead;
mod service;
mod usage;
mod volume;

use std::{collections::HashMap, fs::File, path::PathBuf, sync::Arc};

use coppice_proto::{
    Link,
    internal::{Assignment, keeper_server::KeeperServer},
};
use coppice_vmm::Launcher;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::service::Routes;

use crate::handle::Handle;

/// Raise it when a keeper's machines are of no use to the next release's service.
pub const VERSION: u32 = 1;

pub struct Config {
    pub launcher: Launcher,
    pub hypervisor_reason: String,
    pub disk_server: Link,
    /// Where the disk server has mounted its files.
    pub files: PathBuf,
    /// Only for reporting.
    pub disk_front_end: String,
}

#[derive(Clone)]
pub struct Keeper {
    config: Arc<Config>,
    machines: Arc<Mutex<HashMap<u32, Kept>>>,
    /// How many services attend. For a moment, a dead one can be counted beside its successor.
    attendants: watch::Sender<usize>,
}

struct Kept {
    handle: Handle,
    namespace: File,
    assignment: Option<Assignment>,
}

impl Keeper {
    pub fn new(config: Config) -> Self {
        Self { config: config.into(), machines: Arc::default(), attendants: watch::Sender::new(0) }
    }

    pub fn routes(&self) -> Routes {
        Routes::new(KeeperServer::new(self.clone()))
    }

    pub async fn until_attended(&self, attended: bool) {
        let _ = self.attendants.subscribe().wait_for(|count| (*count > 0) == attended).await;
    }

    pub fn has_sandboxes(&self) -> bool {
        self.machines.lock().values().any(|kept| kept.assignment.is_some())
    }

    pub async fn destroy_all(&self) {
        self.destroy_where(|_| true).await;
    }

    /// The machines are chosen at once. The future only waits for them to go.
    fn destroy_where<F>(&self, doomed: F) -> impl Future<Output = ()> + use<F>
    where
        F: Fn(&Kept) -> bool,
    {
        let mut machines = self.machines.lock();
        let doomed = machines.extract_if(|_, kept| doomed(kept));
        let ends: Vec<_> = doomed.map(|(_, kept)| tokio::spawn(kept.handle.destroy())).collect();
        async { drop(join_all(ends).await) }
    }
}
