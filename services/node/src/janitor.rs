//! Looks after what has no task of its own: an earlier run's leftovers, booted copies, the cache.

use std::{cmp::Reverse, collections::HashMap, time::Duration};

use coppice_proto::{internal::ListIdleRequest, v1::SandboxState};
use coppice_records::keys;
use futures::{FutureExt, future::try_join_all};
use tokio::time::sleep;
use tonic::Result;

use crate::{Node, demand::Demand};

const INTERVAL: Duration = Duration::from_secs(1);
/// Each size of a template stores a guest's memory.
const COPIES_PER_SOURCE: usize = 8;

impl Node {
    /// Owners adopt their VMs, or find them lost. No upload outlives the node's process.
    pub(crate) async fn recover(&self) -> Result<()> {
        let sandboxes = self.records().list(&keys::sandboxes()).await?;
        let own = sandboxes.iter().map(|it| &it.value).filter(|it| it.node_id == self.config.id);
        let running = own.filter(|it| it.state() == SandboxState::Running);
        let ids = running.map(|it| it.id().to_owned()).chain(self.orphans.ids());
        try_join_all(ids.map(|id| self.ask(&id, |_| async { Ok(()) }.boxed()))).await?;

        let snapshots = self.records().list(&keys::snapshots()).await?;
        for record in snapshots.iter().map(|it| &it.value) {
            if record.pending && record.node_id == self.config.id {
                self.withdraw(record).await?;
            }
        }
        self.withdraw_stale_copies().await
    }

    pub(crate) async fn keep_tidy(self) {
        let chores = async {
            let mut failing = false;
            loop {
                sleep(INTERVAL).await;
                self.shrink_slots(Demand::wanted);
                self.shrink_warm_pools(Demand::wanted);
                let outcome = self.sweep().await;
                if let (Err(error), false) = (&outcome, failing) {
                    tracing::warn!("tidying: {}", error.message());
                }
                failing = outcome.is_err();
            }
        };
        self.stopping.run_until_cancelled(chores).await;
    }

    async fn sweep(&self) -> Result<()> {
        for copy_id in self.warm_copies() {
            if self.usable_snapshot(&copy_id).await?.is_none() {
                self.drop_warm_guests(&copy_id);
            }
        }
        let idle = self.disk_server().list_idle(ListIdleRequest {}).await?.into_inner();
        let unreachable = self.layer_store().unreachable(idle).await?.into_inner();
        self.disk_server().evict(unreachable).await.map(drop)
    }

    /// A copy is stale once this node would boot it differently, or its source has enough copies
    /// that were used more lately. The scheduler removes those whose source is deleted.
    pub(crate) async fn withdraw_stale_copies(&self) -> Result<()> {
        let all = self.records().list(&keys::snapshots()).await?;
        let own = all.iter().map(|it| &it.value).filter(|it| it.node_id == self.config.id);
        let mut copies: Vec<_> =
            own.filter(|it| !it.pending && !it.booted_from.is_empty()).collect();
        copies.sort_by_cached_key(|copy| Reverse(self.last_use(copy)));
        let mut kept: HashMap<&str, usize> = HashMap::new();
        for copy in copies {
            let resources = copy.manifest.as_ref().and_then(|it| it.resources).unwrap_or_default();
            let kept = kept.entry(&copy.booted_from).or_default();
            if *kept < COPIES_PER_SOURCE && copy.id() == self.copy_id(&copy.booted_from, resources)
            {
                *kept += 1;
            } else {
                self.withdraw(copy).await?;
            }
        }
        Ok(())
    }
}
