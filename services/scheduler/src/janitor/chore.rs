//! What a record needs done, when, and the doing of it. Mirrors only suggest a chore: each is
//! confirmed against the store itself, or by the node.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_peers::Peers;
use coppice_proto::{
    Reason,
    internal::{SandboxRecord, SnapshotRecord, node_client::NodeClient},
    time,
    v1::{SandboxRef, SandboxState},
};
use coppice_records::{Guard, Records, Stored, Transaction, keys};
use tonic::Result;

use crate::mirrors::Mirrors;

/// How long a node may stay away and still find its pending snapshots and booted copies.
const NODE_ABSENCE: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Subject {
    Sandbox(String),
    Snapshot(String),
}

/// Something without which a record is not kept.
#[derive(Clone, Eq, Hash, PartialEq)]
pub enum Anchor {
    Lease(String),
    Node(String),
    /// The snapshot that a booted copy was made from.
    Source(String),
}

pub enum Chore {
    Settle(Arc<Stored<SandboxRecord>>),
    /// Its lease has ended.
    Delete(Arc<Stored<SandboxRecord>>),
    /// With what must still be missing for that.
    Remove(Arc<Stored<SnapshotRecord>>, Option<Anchor>),
}

/// What the mirrors say of one record.
#[derive(Default)]
pub struct Review {
    pub anchors: Vec<Anchor>,
    pub chore: Option<(Duration, Chore)>,
}

impl Subject {
    pub fn review(&self, mirrors: &Mirrors) -> Review {
        let review = match self {
            Self::Sandbox(id) => {
                mirrors.sandboxes.get(&keys::sandbox(id)).map(|it| review_sandbox(it, mirrors))
            }
            Self::Snapshot(id) => {
                mirrors.snapshots.get(&keys::snapshot(id)).map(|it| review_snapshot(it, mirrors))
            }
        };
        review.unwrap_or_default()
    }
}

fn review_sandbox(stored: Arc<Stored<SandboxRecord>>, mirrors: &Mirrors) -> Review {
    let record = &stored.value;
    let lease = lease_of(record).map(|id| Anchor::Lease(id.into()));
    // One that runs is ended by its own node, unless that has gone.
    let ends_at = record.sandbox.as_ref().and_then(|sandbox| {
        let pauses = sandbox.lifecycle.is_some_and(|it| it.pause_on_timeout);
        sandbox.deadline.filter(|_| sandbox.state() == SandboxState::Running && !pauses)
    });
    let node = ends_at.map(|_| Anchor::Node(record.node_id.clone()));
    let is_gone = |anchor: &Option<Anchor>| anchor.as_ref().is_some_and(|it| it.is_gone(mirrors));
    let due_at = if is_gone(&node) { Some(time::system(ends_at)) } else { record.due_at() };
    let chore = match is_gone(&lease) {
        true => Some((Duration::ZERO, Chore::Delete(stored))),
        false => due_at.map(|at| (until(at), Chore::Settle(stored))),
    };
    Review { anchors: lease.into_iter().chain(node).collect(), chore }
}

fn review_snapshot(stored: Arc<Stored<SnapshotRecord>>, mirrors: &Mirrors) -> Review {
    let record = &stored.value;
    let lease = record.snapshot.iter().map(|it| &it.lease_id).find(|id| !id.is_empty());
    let is_copy = !record.booted_from.is_empty();
    let anchors = [
        lease.map(|id| (Duration::ZERO, Anchor::Lease(id.clone()))),
        is_copy.then(|| (Duration::ZERO, Anchor::Source(record.booted_from.clone()))),
        (is_copy || record.pending).then(|| (NODE_ABSENCE, Anchor::Node(record.node_id.clone()))),
    ];
    let anchors: Vec<_> = anchors.into_iter().flatten().collect();
    let gone = anchors.iter().filter(|(_, anchor)| anchor.is_gone(mirrors));
    let expiry = record.fork_point.as_ref().map(|it| (until(time::system(it.expires_at)), None));
    let causes = gone.map(|(delay, anchor)| (*delay, Some(anchor.clone()))).chain(expiry);
    let first = causes.min_by_key(|(delay, _)| *delay);
    Review {
        chore: first.map(|(delay, missing)| (delay, Chore::Remove(stored, missing))),
        anchors: anchors.into_iter().map(|(_, anchor)| anchor).collect(),
    }
}

/// A sandbox that has ended is only a record, which is erased in its own time.
fn lease_of(record: &SandboxRecord) -> Option<&str> {
    let sandbox = record.sandbox.as_ref().filter(|it| it.state() != SandboxState::Ended)?;
    Some(sandbox.lease_id.as_str()).filter(|id| !id.is_empty())
}

fn until(at: SystemTime) -> Duration {
    at.duration_since(SystemTime::now()).unwrap_or_default()
}

impl Anchor {
    fn is_gone(&self, mirrors: &Mirrors) -> bool {
        match self {
            Self::Lease(id) => mirrors.leases.get(&keys::lease(id)).is_none(),
            Self::Node(id) => mirrors.nodes.get(&keys::node(id)).is_none(),
            Self::Source(id) => mirrors.snapshots.get(&keys::snapshot(id)).is_none(),
        }
    }

    fn absence(&self) -> Guard {
        match self {
            Self::Lease(id) => Guard::at(&keys::lease(id), None),
            Self::Node(id) => Guard::at(&keys::node(id), None),
            Self::Source(id) => Guard::at(&keys::snapshot(id), None),
        }
    }
}

impl Chore {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Settle(_) => "settle",
            Self::Delete(_) => "delete_sandbox",
            Self::Remove(..) => "remove_snapshot",
        }
    }

    pub async fn run(self, records: &Records, peers: &Peers) -> Result<()> {
        let done = match self {
            Self::Settle(stored) => {
                let mut node = NodeClient::new(peers.node_or_any(&stored.value.node_id)?);
                node.settle(SandboxRef { sandbox_id: stored.value.id().into() }).await.map(drop)
            }
            Self::Delete(stored) => delete(stored.value.id(), records, peers).await,
            Self::Remove(stored, missing) => remove(&stored, missing, records).await,
        };
        done.or_else(|error| match Reason::of(&error) {
            Some(Reason::SandboxNotFound | Reason::SandboxEnded) => Ok(()),
            _ => Err(error),
        })
    }
}

async fn delete(id: &str, records: &Records, peers: &Peers) -> Result<()> {
    let view = records.view();
    let Some(Stored { value: record, .. }) = view.get(&keys::sandbox(id)).await? else {
        return Ok(());
    };
    let Some(lease) = lease_of(&record) else { return Ok(()) };
    if view.get(&keys::lease(lease)).await?.is_none() {
        let mut node = NodeClient::new(peers.node_or_any(&record.node_id)?);
        node.delete(SandboxRef { sandbox_id: id.into() }).await?;
    }
    Ok(())
}

/// The guard on its revision is what saves a snapshot that is promoted meanwhile.
async fn remove(
    stored: &Stored<SnapshotRecord>,
    missing: Option<Anchor>,
    records: &Records,
) -> Result<()> {
    let (record, key) = (&stored.value, keys::snapshot(stored.value.id()));
    let removal = Transaction::new().when(Guard::unchanged(&key, Some(stored))).remove(&key);
    let mut removal = missing.iter().map(Anchor::absence).fold(removal, Transaction::when);
    if let Some(snapshot) = record.snapshot.as_ref().filter(|it| !it.name.is_empty()) {
        let name = keys::name((!snapshot.shared).then_some(&record.tenant), &snapshot.name);
        let named = records.get(&name).await?;
        if named.as_ref().is_some_and(|it| it.value.snapshot_id == snapshot.id) {
            removal = removal.when(Guard::unchanged(&name, named.as_ref())).remove(&name);
        }
    }
    records.commit(removal).await.map(drop)
}
