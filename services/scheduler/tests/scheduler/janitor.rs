use std::time::Duration;

use coppice_proto::{
    internal::{ForkPoint, SandboxRecord, SnapshotRecord},
    time,
    v1::{Lifecycle, Sandbox, SandboxState, Snapshot},
};
use coppice_records::{Transaction, keys};

use crate::world::World;

impl World {
    pub async fn sandbox(&self, id: &str, state: SandboxState, change: impl FnOnce(&mut Sandbox)) {
        let mut sandbox = Sandbox { id: id.into(), state: state.into(), ..Sandbox::default() };
        change(&mut sandbox);
        let record =
            SandboxRecord { sandbox: Some(sandbox), node_id: "n".into(), ..<_>::default() };
        self.commit(Transaction::new().put(&keys::sandbox(id), &record)).await;
    }

    pub async fn snapshot(&self, id: &str, lease: &str, change: impl FnOnce(&mut SnapshotRecord)) {
        let snapshot = Snapshot { id: id.into(), lease_id: lease.into(), ..Snapshot::default() };
        let (snapshot, tenant, node_id) = (Some(snapshot), "a".into(), "n".into());
        let mut record = SnapshotRecord { snapshot, tenant, node_id, ..SnapshotRecord::default() };
        change(&mut record);
        self.commit(Transaction::new().put(&keys::snapshot(id), &record)).await;
    }

    pub fn calls(&self) -> Vec<String> {
        let mut calls = std::mem::take(&mut *self.nodes.calls.lock());
        calls.sort();
        calls
    }
}

fn after(milliseconds: u64) -> Option<time::Timestamp> {
    Some(time::after(Duration::from_millis(milliseconds)))
}

#[tokio::test]
async fn sandboxes_that_no_node_looks_after_are_settled_when_they_are_due() {
    use SandboxState::{Ended, Paused, Running};
    let world = World::new().await;
    world.sandbox("old", Ended, |_| {}).await;
    world.sandbox("recent", Ended, |it| it.stopped_at = after(0)).await;
    world.sandbox("extended", Paused, |it| it.deadline = after(0)).await;
    world.sandbox("extended", Paused, |it| it.deadline = after(u64::from(u32::MAX))).await;
    let (node, _other, _scheduler) =
        (world.node("n").await, world.node("other").await, world.scheduler("s").await);
    world.sandbox("overdue", Running, |it| it.deadline = after(0)).await;
    let pausing = Some(Lifecycle { pause_on_timeout: true, ..Lifecycle::default() });
    world.sandbox("pausing", Running, |it| (it.deadline, it.lifecycle) = (after(0), pausing)).await;
    world.sandbox("soon", Paused, |it| it.deadline = after(200)).await;
    world.until_left("extended overdue pausing recent").await;
    assert_eq!(world.calls(), ["n Settle old", "n Settle soon"]);

    node.leave().await;
    world.until_left("extended pausing recent").await;
    assert_eq!(world.calls(), ["other Settle overdue"]);
}

#[tokio::test]
async fn expired_fork_points_stray_copies_and_abandoned_uploads_are_removed() {
    let world = World::new().await;
    let _scheduler = world.scheduler("s").await;
    let expiring = |in_ms| Some(ForkPoint { expires_at: after(in_ms), parent: None });
    world.snapshot("uploading", "", |it| it.pending = true).await;
    world.snapshot("held", "", |it| it.fork_point = expiring(86_400_000)).await;
    world.snapshot("held-copy", "", |it| it.booted_from = "held".into()).await;
    world.snapshot("stale", "", |it| it.fork_point = expiring(200)).await;
    world.snapshot("stale-copy", "", |it| it.booted_from = "stale".into()).await;
    world.until_left("held held-copy uploading").await;

    // Their node never registered, and is given up on after an hour.
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(3601)).await;
    tokio::time::resume();
    world.until_left("held").await;
}
