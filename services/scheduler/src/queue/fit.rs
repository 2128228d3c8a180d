//! What a sandbox needs of a node, apart from room.

use coppice_proto::{
    Reason,
    internal::{PlaceRequest, Platform},
    refusals,
    v1::Resources,
};
use tonic::{Result, Status};

/// The guest's kernel and filesystem need this much.
pub const SMALLEST: Resources = Resources { cpus: 1, memory_mib: 128, disk_mib: 64 };

/// Requests with equal needs can use exactly the same nodes.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Needs {
    pub resources: Resources,
    pub platform: Option<Platform>,
    pub pinned_to: Option<String>,
}

impl Needs {
    pub fn of(request: &PlaceRequest) -> Self {
        Self {
            resources: request.resources.unwrap_or(SMALLEST),
            platform: request.platform.clone(),
            pinned_to: request.pinned.then(|| request.preferred_node_id.clone()),
        }
    }

    pub fn are_met_by(&self, largest: Resources, platform: &Platform) -> bool {
        self.misfit(largest).is_none()
            && self.platform.as_ref().is_none_or(|origin| platform.can_load(origin))
    }

    /// Why no node will do, given the `largest` of each.
    pub fn refusal(&self, sizes: impl Iterator<Item = Resources>) -> Status {
        let best = sizes.max_by_key(|&it| (self.misfit(it).is_none(), it.memory_mib));
        match self.check_size(best.unwrap_or_default()) {
            Err(too_large) => too_large,
            Ok(()) => refusals::cannot_load(&self.platform.clone().unwrap_or_default()),
        }
    }

    fn check_size(&self, largest: Resources) -> Result<()> {
        let Some((what, wanted, least, most)) = self.misfit(largest) else { return Ok(()) };
        Err(Reason::ImpossibleSize
            .error(format!("a sandbox here has {least} to {most} {what}, not {wanted}")))
    }

    fn misfit(&self, most: Resources) -> Option<(&'static str, u32, u32, u32)> {
        let wanted = self.resources;
        [
            ("CPUs", wanted.cpus, SMALLEST.cpus, most.cpus),
            ("MiB of memory", wanted.memory_mib, SMALLEST.memory_mib, most.memory_mib),
            ("MiB of disk", wanted.disk_mib, SMALLEST.disk_mib, most.disk_mib),
        ]
        .into_iter()
        .find(|&(_, wanted, least, most)| !(least..=most).contains(&wanted))
    }
}
