//! The only public door. It checks callers and arguments, answers reads from the records, and
//! sends the rest to the service that owns it. Any gateway can serve any call.

mod admin;
mod auth;
mod builds;
mod call;
mod colleagues;
mod directory;
mod drain;
mod events;
mod graft;
mod idempotency;
mod launch;
mod leases;
pub mod limits;
mod links;
mod listing;
mod queue;
mod relay;
mod resume;
mod routing;
mod sandboxes;
mod server;
mod settings;
mod snapshots;
mod templates;

use std::sync::{Arc, OnceLock};

use coppice_events::Feed;
use coppice_peers::{Membership, Peers};
use coppice_proto::{
    Role,
    internal::{KeyRecord, Registration, SnapshotRecord},
};
use coppice_records::{Mirror, Records, SharedReads, keys};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};
use tokio_util::sync::CancellationToken;
use tonic::{Result, service::Routes};

pub use auth::Caller;

use crate::directory::Directory;

/// The template of a request that names none.
pub const DEFAULT_TEMPLATE: &str = "base";
const MISSES_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Gateway {
    state: Arc<State>,
    builds: Arc<builds::Builds>,
    /// Built on first use. Its handlers hold a gateway whose own cell stays empty.
    routes: Arc<OnceLock<Routes>>,
}

pub struct Config {
    pub records: Records,
    pub peers: Peers,
    pub events: Arc<dyn Feed>,
    /// Where other gateways reach [`Gateway::internal_routes`].
    pub me: Registration,
}

struct State {
    config: Config,
    salt: OnceCell<Vec<u8>>,
    keys: Mirror<KeyRecord>,
    /// For reading what the mirrors lack, which anyone can ask for, with or without a key.
    miss_turns: Semaphore,
    directory: Directory,
    /// By tenant and name.
    resolutions: SharedReads<(String, String), SnapshotRecord>,
    /// A lease's tenant, by its id.
    lease_owners: SharedReads<String, Option<String>>,
    wakes: relay::Wakes,
    attempts: launch::Attempts,
    spool: graft::SpoolBudget,
    membership: Mutex<Option<Membership>>,
    stopped: CancellationToken,
}

impl Gateway {
    pub async fn start(config: Config) -> Result<Self> {
        let records = &config.records;
        let state = State {
            salt: OnceCell::new(),
            keys: records.mirror(&keys::api_keys()).await?,
            miss_turns: Semaphore::new(MISSES_AT_ONCE),
            directory: Directory::new(records.mirror(&keys::sandboxes()).await?),
            resolutions: <_>::default(),
            lease_owners: <_>::default(),
            wakes: <_>::default(),
            attempts: <_>::default(),
            spool: <_>::default(),
            membership: Mutex::new(Some(
                coppice_peers::join(records, Role::Gateway, config.me.clone()).await?,
            )),
            stopped: CancellationToken::new(),
            config,
        };
        let gateway = Self { state: state.into(), builds: <_>::default(), routes: <_>::default() };
        gateway.in_background(gateway.directory().clone().follow());
        gateway.in_background(gateway.clone().keep_sweeping());
        Ok(gateway)
    }

    /// Leaves the cluster. The other gateways then fail its unfinished builds.
    pub async fn stop(&self) {
        self.state.stopped.cancel();
        let membership = self.state.membership.lock().take();
        if let Some(membership) = membership {
            membership.leave().await;
        }
    }

    fn in_background(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.state.stopped.clone().run_until_cancelled_owned(task));
    }

    fn id(&self) -> &str {
        &self.state.config.me.id
    }

    fn records(&self) -> &Records {
        &self.state.config.records
    }

    fn peers(&self) -> &Peers {
        &self.state.config.peers
    }

    fn directory(&self) -> &Directory {
        &self.state.directory
    }
}
