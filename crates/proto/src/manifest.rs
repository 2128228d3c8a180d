//! Questions that several services ask of a snapshot and its manifest.

use crate::{
    internal::{Manifest, Platform, SnapshotRecord, Stacks},
    v1::Resources,
};

impl Resources {
    /// Fills in the zeros.
    #[must_use]
    pub fn or(self, defaults: Self) -> Self {
        let or = |value, default| if value == 0 { default } else { value };
        Self {
            cpus: or(self.cpus, defaults.cpus),
            memory_mib: or(self.memory_mib, defaults.memory_mib),
            disk_mib: or(self.disk_mib, defaults.disk_mib),
        }
    }
}

impl SnapshotRecord {
    pub fn id(&self) -> &str {
        self.snapshot.as_ref().map_or("", |snapshot| &snapshot.id)
    }

    pub fn is_node_local(&self) -> bool {
        self.snapshot.as_ref().is_some_and(|snapshot| snapshot.node_local)
    }
}

impl Stacks {
    pub fn layers(&self) -> impl Iterator<Item = &String> {
        let devices = (!self.devices.is_empty()).then_some(&self.devices);
        self.disk.iter().chain(&self.memory).chain(devices)
    }
}

impl Manifest {
    pub fn layers(&self) -> impl Iterator<Item = &String> {
        self.stacks.iter().flat_map(Stacks::layers)
    }

    pub fn has_memory(&self) -> bool {
        self.stacks.as_ref().is_some_and(|stacks| !stacks.devices.is_empty())
    }

    #[must_use]
    pub fn without_memory(&self) -> Self {
        let disk = self.stacks.iter().flat_map(|stacks| stacks.disk.clone()).collect();
        let stacks = Stacks { disk, ..Stacks::default() };
        Self { resources: self.resources, stacks: Some(stacks), platform: None }
    }
}

impl Platform {
    /// Whether memory that was captured on `origin` loads here.
    pub fn can_load(&self, origin: &Self) -> bool {
        self.hypervisor == origin.hypervisor
            && self.hypervisor_version == origin.hypervisor_version
            && self.cpu == origin.cpu
    }
}
