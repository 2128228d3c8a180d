//! Looks after what has no task of its own: paused and ended sandboxes, booted copies, the cache.

use std::{cmp::Reverse, collections::HashMap, time::Duration};

use coppice_proto::{
    OrInternal,
    internal::{ListIdleRequest, SnapshotRecord},
    v1::{Sandbox, SandboxState},
};
use coppice_records::keys;
use futures::{FutureExt, future::try_join_all};
use tokio::task::spawn_blocking;
use tonic::Result;

use crate::{Node, sandbox::Owner};

pub const INTERVAL: Duration = Duration::from_secs(1);
/// Each size of a template stores a guest's memory.
const COPIES_PER_SOURCE: usize = 8;

impl Node {
    /// No VM and no upload outlives the node's process. Owners find their sandboxes lost.
    pub(crate) async fn recover(&self) -> Result<()> {
        self.tidy_sandboxes(|sandbox| sandbox.state() == SandboxState::Running).await?;
        let snapshots = self.records().list(&keys::snapshots())?.into_iter().map(|it| it.value);
        for record in snapshots.filter(|it| it.pending && it.node_id == self.config.id) {
            self.withdraw(&record).await?;
        }
        Ok(())
    }

    pub(crate) async fn sweep(&self) -> Result<()> {
        self.tidy_sandboxes(|it| it.state() != SandboxState::Running && Owner::is_overdue(it))
            .await?;
        self.withdraw_stale_copies().await?;
        let idle = self.disk_server().list_idle(ListIdleRequest {}).await?.into_inner();
        let unreachable = self.layer_store().unreachable(idle).await?.into_inner();
        self.disk_server().evict(unreachable).await.map(drop)
    }

    async fn tidy_sandboxes(&self, needs_it: fn(&Sandbox) -> bool) -> Result<()> {
        let records = self.records().clone();
        let all = spawn_blocking(move || records.list(&keys::sandboxes()))
            .await
            .or_internal("tidying")??;
        let own = all.into_iter().filter(|it| it.value.node_id == self.config.id);
        let due = own.filter_map(|it| it.value.sandbox).filter(needs_it);
        try_join_all(due.map(|it| self.ask(&it.id, |owner| owner.tidy().boxed()))).await.map(drop)
    }

    /// A copy is stale once its source is deleted, this node would boot it differently, or the
    /// source has enough copies that were used more lately.
    async fn withdraw_stale_copies(&self) -> Result<()> {
        let all: Vec<SnapshotRecord> =
            self.records().list(&keys::snapshots())?.into_iter().map(|it| it.value).collect();
        let mut room: HashMap<&str, usize> =
            all.iter().map(|it| (it.id(), COPIES_PER_SOURCE)).collect();
        let own = |it: &&SnapshotRecord| it.node_id == self.config.id && !it.pending;
        let mut copies: Vec<_> =
            all.iter().filter(own).filter(|it| !it.booted_from.is_empty()).collect();
        copies.sort_by_cached_key(|copy| Reverse(self.last_use(copy)));
        for copy in copies {
            let resources = copy.manifest.as_ref().and_then(|it| it.resources).unwrap_or_default();
            match room.get_mut(copy.booted_from.as_str()) {
                Some(room @ 1..) if copy.id() == self.copy_id(&copy.booted_from, resources) => {
                    *room -= 1
                }
                _ => {
                    self.withdraw(copy).await?;
                    self.drop_warm_guests(copy.id());
                }
            }
        }
        Ok(())
    }
}
