//! What a create, fork or rollback restores.

use coppice_proto::{
    internal::{GuestDefaults, Manifest, SnapshotRecord},
    refusals,
    v1::{Resources, Sandbox},
};
use coppice_records::{Guard, keys};
use tonic::{Result, Status};

use crate::Node;

#[derive(Clone)]
pub struct Origin {
    pub head: Manifest,
    pub defaults: GuestDefaults,
    /// The snapshot that users know it by.
    pub snapshot_id: String,
    /// What a child inherits from: its parent, or else only a template's name.
    pub parent: Sandbox,
    /// The id of the booted template that `head` belongs to.
    pub booted_copy: Option<String>,
    /// The record that keeps `head` from collection, until a sandbox's own does.
    anchor_id: String,
    name: String,
}

impl Origin {
    pub fn guard(&self) -> Guard {
        Guard::present(&keys::snapshot(&self.anchor_id))
    }

    /// What to say if the guard fails.
    pub fn gone(&self) -> Status {
        refusals::snapshot_not_found(&self.name)
    }

    /// A restore may have failed because the snapshot was deleted under it.
    pub async fn explain(&self, node: &Node, error: Status) -> Status {
        let is_gone = matches!(node.usable_snapshot(&self.anchor_id).await, Ok(None));
        if is_gone { self.gone() } else { error }
    }
}

impl Node {
    /// The caller holds a seat, since this may boot a guest.
    pub(crate) async fn origin(
        &self,
        mut source: SnapshotRecord,
        name: &str,
        resources: Resources,
        disk_only: bool,
    ) -> Result<Origin> {
        let snapshot = source.snapshot.clone().unwrap_or_default();
        self.note_source(&snapshot.id);
        let parent = source.fork_point.as_mut().and_then(|it| it.parent.take());
        let must_boot = disk_only || snapshot.disk_only || snapshot.resources != Some(resources);
        let restored = if must_boot { self.booted_copy(source, resources).await? } else { source };
        let anchor_id = restored.id().to_owned();
        Ok(Origin {
            head: restored.manifest.unwrap_or_default(),
            defaults: restored.defaults.unwrap_or_default(),
            snapshot_id: parent.as_ref().map_or(snapshot.id, |it| it.snapshot_id.clone()),
            parent: parent.unwrap_or(Sandbox { template: name.into(), ..Sandbox::default() }),
            booted_copy: must_boot.then(|| anchor_id.clone()),
            anchor_id,
            name: name.into(),
        })
    }
}
