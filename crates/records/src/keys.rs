//! Where each kind of record lives. These paths are part of the stored format.

use std::marker::PhantomData;

use coppice_proto::internal::{KeyRecord, NameRecord, SandboxRecord, SnapshotRecord};

/// The key of a `T`, or a prefix of such keys.
pub struct Key<T>(String, PhantomData<fn() -> T>);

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

pub fn api_key(id: &str) -> Key<KeyRecord> {
    Key::new(format!("keys/{id}"))
}

pub fn api_keys() -> Key<KeyRecord> {
    api_key("")
}
