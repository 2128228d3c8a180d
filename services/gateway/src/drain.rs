//! Emptying a node.

use coppice_proto::{
    Reason,
    time::Span,
    v1::{DrainNodeResponse, Queueing, ResumeRequest, SandboxRef},
};
use coppice_records::{Transaction, keys};
use futures::{StreamExt, TryStreamExt, stream};
use tonic::{Result, Status};

use crate::{Gateway, call::WaitLimit, directory::Term, limits, routing::Found};

const MOVED_AT_ONCE: usize = 8;
/// Sandboxes that were granted room before the drain can still arrive.
const ROUNDS: usize = 5;

enum Fate {
    Moved,
    Asleep,
    /// Its owner paused or deleted it first.
    Untouched,
}

impl Gateway {
    pub(crate) async fn undrain(&self, node_id: &str) -> Result<()> {
        let key = keys::drained(node_id);
        if self.records().get(&key).await?.is_none() {
            return self.check_node(node_id).await;
        }
        self.records().commit(Transaction::new().remove(&key)).await.map(drop)
    }

    pub(crate) async fn drain(&self, node_id: &str) -> Result<DrainNodeResponse> {
        self.check_node(node_id).await?;
        let mark = Transaction::new().put(&keys::drained(node_id), &node_id.to_owned());
        self.records().commit(mark).await?;
        let mut tally = DrainNodeResponse::default();
        for _ in 0..ROUNDS {
            let running = self.directory().all(Term::RunningOn(node_id)).await?;
            if running.is_empty() {
                return self.store_checkpoints(node_id).await.map(|()| tally);
            }
            let fates = stream::iter(running).map(|found| self.move_off(found));
            // One that cannot move must not keep the others there.
            for fate in fates.buffer_unordered(MOVED_AT_ONCE).collect::<Vec<_>>().await {
                match fate? {
                    Fate::Moved => tally.moved += 1,
                    Fate::Asleep => tally.asleep += 1,
                    Fate::Untouched => {}
                }
            }
        }
        Err(Reason::Unavailable.error(format!("sandboxes are still arriving on node {node_id}")))
    }

    async fn check_node(&self, id: &str) -> Result<()> {
        let unknown = || Reason::NodeNotFound.error(format!("no node {id:.128} is registered"));
        self.records().get(&keys::node(id)).await?.map(drop).ok_or_else(unknown)
    }

    async fn move_off(&self, found: Found) -> Result<Fate> {
        let sandbox_id = found.value.id().to_owned();
        let mut node = self.node(&found.value.node_id)?;
        match node.evict(SandboxRef { sandbox_id: sandbox_id.clone() }).await {
            Ok(evicted) if evicted.get_ref().changed => {}
            Err(error) if !is_gone(&error) => return Err(error),
            _ => return Ok(Fate::Untouched),
        }
        let resumed = async {
            let found = self.record(&sandbox_id).await?;
            let queueing = Some(Queueing { max_wait: Some(Span::default()), ..<_>::default() });
            let request = ResumeRequest { sandbox_id, queueing, ..ResumeRequest::default() };
            self.resume_sandbox(found, request, WaitLimit::after(limits::MAX_WAIT)).await
        };
        Ok(match resumed.await {
            Ok(_) => Fate::Moved,
            Err(error) if is_gone(&error) => Fate::Untouched,
            Err(_) => Fate::Asleep,
        })
    }

    /// A booted copy is left: any node can make its own.
    async fn store_checkpoints(&self, node_id: &str) -> Result<()> {
        let mut records = self.records().list(&keys::snapshots()).await?;
        records.retain(|it| {
            it.value.node_id == node_id && !it.value.pending && it.value.booted_from.is_empty()
        });
        let records = stream::iter(records).map(Ok);
        let stored = records.try_for_each_concurrent(MOVED_AT_ONCE, |record| async move {
            match self.store(&record.value).await {
                Err(error) if !is_gone(&error) => Err(error),
                _ => Ok(()),
            }
        });
        stored.await
    }
}

fn is_gone(error: &Status) -> bool {
    use Reason::*;
    matches!(Reason::of(error), Some(SandboxNotFound | SandboxEnded | SnapshotNotFound))
}
