use coppice_proto::{
    internal::{LeaseRecord, Registration, SandboxRecord, SnapshotRecord},
    v1::Quota,
};
use coppice_records::{Mirror, Records, keys};
use tonic::Result;

/// The records that a leader works from. Standbys keep them too, so that taking over reads nothing.
#[derive(Clone)]
pub struct Mirrors {
    pub nodes: Mirror<Registration>,
    pub drained: Mirror<String>,
    pub quotas: Mirror<Quota>,
    pub leases: Mirror<LeaseRecord>,
    pub sandboxes: Mirror<SandboxRecord>,
    pub snapshots: Mirror<SnapshotRecord>,
}

impl Mirrors {
    pub async fn new(records: &Records) -> Result<Self> {
        Ok(Self {
            nodes: records.mirror(&keys::nodes()).await?,
            drained: records.mirror(&keys::drained("")).await?,
            quotas: records.mirror(&keys::quotas()).await?,
            leases: records.mirror(&keys::leases()).await?,
            sandboxes: records.mirror(&keys::sandboxes()).await?,
            snapshots: records.mirror(&keys::snapshots()).await?,
        })
    }
}
