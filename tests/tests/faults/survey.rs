//! Looks at the records, the bucket and the nodes, past the API.

use std::fs;

use coppice_proto::{
    internal::{Manifest, SandboxRecord, SnapshotRecord},
    v1::SandboxState,
};
use coppice_tests::{Cluster, Party};

use crate::{model::Census, nemesis::guests, worker::Worker};

pub struct Records {
    sandboxes: Vec<SandboxRecord>,
    ended: Vec<SandboxRecord>,
    snapshots: Vec<SnapshotRecord>,
}

impl Records {
    pub fn read(cluster: &Cluster) -> Self {
        let all: Vec<SandboxRecord> = cluster.records("sandboxes/");
        let (ended, sandboxes) = all.into_iter().partition(|it| it.state() == SandboxState::Ended);
        Self { sandboxes, ended, snapshots: cluster.records("snapshots/") }
    }

    /// Each record's id, with each layer that it names.
    pub fn layers(&self) -> impl Iterator<Item = (&str, &String)> {
        let sandboxes = self.sandboxes.iter().map(|it| (it.id(), &it.head));
        let all = sandboxes.chain(self.snapshots.iter().map(|it| (it.id(), &it.manifest)));
        all.flat_map(|(id, it)| it.iter().flat_map(Manifest::layers).map(move |layer| (id, layer)))
    }

    /// Those that the scheduler will remove when they expire.
    pub fn fork_points(&self) -> impl Iterator<Item = &str> {
        let expires = |it: &&SnapshotRecord| it.fork_point.iter().any(|it| it.expires_at.is_some());
        self.snapshots.iter().filter(expires).map(SnapshotRecord::id)
    }
}

pub fn census(cluster: &Cluster, workers: &[Worker]) -> Census {
    let (records, nodes) = (Records::read(cluster), [1, 2].map(Party::Node));
    let in_state = |state| records.sandboxes.iter().filter(move |it| it.state() == state);
    let is_local = |it: &SnapshotRecord| it.snapshot.iter().any(|it| it.node_local);
    let snapshots = records.snapshots.iter().filter(|it| !it.pending && !is_local(it));
    let durable = in_state(SandboxState::Paused).map(|it| &it.head);
    let durable = durable.chain(snapshots.map(|it| &it.manifest)).flatten();
    let files = |directory: &str| {
        let paths = nodes.map(|node| cluster.daemon(node).directory().join("data").join(directory));
        let entries = paths.into_iter().flat_map(fs::read_dir).flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
    };
    let ids = records.sandboxes.iter().map(SandboxRecord::id);
    let ids = ids.chain(records.snapshots.iter().map(SnapshotRecord::id));
    let ids = ids.filter(|id| records.fork_points().all(|point| point != *id));
    Census {
        expected: workers.iter().flat_map(Worker::holdings).collect(),
        deleted: workers.iter().flat_map(Worker::deleted).collect(),
        recorded: ids.map(String::from).collect(),
        ended: records.ended.iter().map(|it| it.id().into()).collect(),
        running: in_state(SandboxState::Running).count(),
        guests: nodes.iter().map(|&node| guests(cluster, node).len()).sum(),
        named: records.layers().map(|(_, layer)| layer.clone()).collect(),
        durable: durable.flat_map(Manifest::layers).cloned().collect(),
        stored: cluster.layers().iter().map(|key| key.replace("layers/", "")).collect(),
        cached: files("cache/layers").collect(),
        scratch: files("cache/writable").chain(files("spill")).collect(),
    }
}
