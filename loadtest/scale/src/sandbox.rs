//! The records that a real node would write, with layers that do not exist.

use coppice_proto::{
    ids,
    internal::{
        GuestDefaults, LaunchRequest, Manifest, Platform, SandboxRecord, SnapshotRecord, Stacks,
    },
    time,
    v1::{Resources, Sandbox, SandboxState, Snapshot},
};

const SIZE: Resources = Resources { cpus: 1, memory_mib: 1024, disk_mib: 8192 };

pub fn platform() -> Platform {
    let (hypervisor, hypervisor_version) = ("simulated".into(), "1".into());
    Platform { hypervisor, hypervisor_version, cpu: "c".repeat(16), guest: "g".repeat(16) }
}

/// A booted template.
pub fn template(tenant: String, name: String, node_id: String) -> SnapshotRecord {
    let layers = |count| (0..count).map(|_| ids::layer()).collect();
    let stacks = Stacks { disk: layers(2), memory: layers(1), devices: ids::layer() };
    let (resources, created_at) = (Some(SIZE), Some(time::now()));
    let id = ids::snapshot();
    SnapshotRecord {
        snapshot: Some(Snapshot {
            id,
            name,
            shared: true,
            resources,
            created_at,
            ..Snapshot::default()
        }),
        tenant,
        manifest: Some(Manifest { resources, stacks: Some(stacks), platform: Some(platform()) }),
        defaults: Some(GuestDefaults { user: "user".into(), ..GuestDefaults::default() }),
        node_id,
        ..SnapshotRecord::default()
    }
}

pub fn record(id: &str, node_id: &str, launch: &LaunchRequest) -> SandboxRecord {
    let source = launch.source.clone().unwrap_or_default();
    let (snapshot, options) =
        (source.record.unwrap_or_default(), launch.options.clone().unwrap_or_default());
    let sandbox = Sandbox {
        id: id.into(),
        state: SandboxState::Running.into(),
        template: source.template,
        resources: source.resources,
        labels: options.labels,
        lifecycle: Some(options.lifecycle.unwrap_or_default()),
        network: Some(options.network.unwrap_or_default()),
        created_at: Some(time::now()),
        started_at: Some(time::now()),
        deadline: Some(time::after(std::time::Duration::from_secs(86_400))),
        access_token: ids::secret(),
        traffic_token: ids::secret(),
        node_id: node_id.into(),
        snapshot_id: snapshot.id().into(),
        ..Sandbox::default()
    };
    SandboxRecord {
        sandbox: Some(sandbox),
        tenant: source.tenant,
        node_id: node_id.into(),
        epoch: 1,
        snapshot_id: snapshot.id().into(),
        head: snapshot.manifest,
        defaults: snapshot.defaults,
        request_digest: launch.request_digest.clone(),
        sequence: 1,
        repeatable_until: None,
    }
}
