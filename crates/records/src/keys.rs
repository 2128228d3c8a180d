//! Where each kind of record lives. These paths are part of the stored format.

use std::marker::PhantomData;

use coppice_proto::{
    internal::{
        BuildLogRecord, CacheRecord, ForeignLayerRecord, KeyRecord, LeaseRecord, NameRecord,
        Registration, SandboxRecord, SnapshotRecord, TemplateRecord, UnfinishedCallRecord,
    },
    v1::Quota,
};

/// The key of a `T`, or a prefix of such keys.
pub struct Key<T>(String, PhantomData<fn() -> T>);

impl<T> Clone for Key<T> {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl<T> Key<T> {
    fn new(path: String) -> Self {
        Self(path, PhantomData)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub fn sandbox(id: &str) -> Key<SandboxRecord> {
    Key::new(format!("sandboxes/{id}"))
}

pub fn sandboxes() -> Key<SandboxRecord> {
    sandbox("")
}

pub fn snapshot(id: &str) -> Key<SnapshotRecord> {
    Key::new(format!("snapshots/{id}"))
}

pub fn snapshots() -> Key<SnapshotRecord> {
    snapshot("")
}

/// A name without a tenant is shared by all of them.
pub fn name(tenant: Option<&str>, name: &str) -> Key<NameRecord> {
    Key::new(format!("names/{}/{name}", tenant.unwrap_or_default()))
}

pub fn foreign_layer(id: &str) -> Key<ForeignLayerRecord> {
    Key::new(format!("foreign-layers/{id}"))
}

pub fn template(tenant: &str, name: &str) -> Key<TemplateRecord> {
    Key::new(format!("templates/{tenant}/{name}"))
}

pub fn templates_of(tenant: &str) -> Key<TemplateRecord> {
    template(tenant, "")
}

pub fn templates() -> Key<TemplateRecord> {
    Key::new("templates/".into())
}

pub fn build_log(build_id: &str) -> Key<BuildLogRecord> {
    Key::new(format!("build-logs/{build_id}"))
}

pub fn build_cache(tenant: &str, key: &str) -> Key<CacheRecord> {
    Key::new(format!("build-cache/{tenant}/{key}"))
}

pub fn build_caches() -> Key<CacheRecord> {
    Key::new("build-cache/".into())
}

/// Made by the first gateway that needs it, and never changed.
pub fn setting(name: &str) -> Key<Vec<u8>> {
    Key::new(format!("settings/{name}"))
}

pub fn unfinished_call(id: &str) -> Key<UnfinishedCallRecord> {
    Key::new(format!("unfinished-calls/{id}"))
}

pub fn unfinished_calls() -> Key<UnfinishedCallRecord> {
    unfinished_call("")
}

pub fn api_key(id: &str) -> Key<KeyRecord> {
    Key::new(format!("keys/{id}"))
}

pub fn api_keys() -> Key<KeyRecord> {
    api_key("")
}

pub fn lease(id: &str) -> Key<LeaseRecord> {
    Key::new(format!("leases/{id}"))
}

pub fn leases() -> Key<LeaseRecord> {
    lease("")
}

/// Holds the lease's id.
pub fn lease_name(tenant: &str, name: &str) -> Key<String> {
    Key::new(format!("lease-names/{tenant}/{name}"))
}

pub fn quota(tenant: &str) -> Key<Quota> {
    Key::new(format!("quotas/{tenant}"))
}

pub fn quotas() -> Key<Quota> {
    quota("")
}

/// Present while the node is drained. Holds its id.
pub fn drained(node_id: &str) -> Key<String> {
    Key::new(format!("drained/{node_id}"))
}

/// Every registration, the leader's too.
pub fn services() -> Key<Registration> {
    Key::new("services/".into())
}

pub fn nodes() -> Key<Registration> {
    node("")
}

pub fn node(id: &str) -> Key<Registration> {
    Key::new(format!("services/nodes/{id}"))
}

pub fn gateway(id: &str) -> Key<Registration> {
    Key::new(format!("services/gateways/{id}"))
}

pub fn snapshotd(id: &str) -> Key<Registration> {
    Key::new(format!("services/snapshotds/{id}"))
}

/// The scheduler that leads.
pub fn leader() -> Key<Registration> {
    Key::new("services/leader".into())
}
