//! The choice itself. A node's room may be stale, so it ranks nodes and excludes none.

use coppice_proto::{
    Reason,
    internal::{NodeStatus, PlaceRequest, Platform},
    refusals,
    v1::{NodeInfo, Resources},
};
use tonic::Result;

/// The guest's kernel and filesystem need this much.
const SMALLEST: Resources = Resources { cpus: 1, memory_mib: 128, disk_mib: 64 };

pub fn choose(nodes: Vec<NodeStatus>, request: &PlaceRequest) -> Result<String> {
    let preferred = |node: &NodeInfo| node.id == request.preferred_node_id;
    let mut nodes: Vec<(NodeInfo, Platform)> =
        nodes.into_iter().filter_map(|node| node.info.zip(node.platform)).collect();
    nodes.retain(|(node, _)| !request.node_local || preferred(node));

    let wanted = request.resources.unwrap_or_default();
    let largest = |node: &NodeInfo| node.largest.unwrap_or_default();
    let Some(most) = nodes.iter().map(|(node, _)| largest(node)).max_by_key(|it| it.memory_mib)
    else {
        return Err(Reason::Unavailable.error("no node that could run it is in reach"));
    };
    nodes.retain(|(node, _)| misfit(wanted, largest(node)).is_none());
    if let Some(complaint) = misfit(wanted, most).filter(|_| nodes.is_empty()) {
        return Err(Reason::ImpossibleSize.error(complaint));
    }

    let origin = request.platform.as_ref();
    nodes.retain(|(_, platform)| origin.is_none_or(|origin| platform.can_load(origin)));
    let rank = |node: &NodeInfo| (preferred(node) && node.room >= request.count, node.room);
    let best = nodes.into_iter().map(|(node, _)| node).max_by_key(rank);
    best.map(|node| node.id)
        .ok_or_else(|| refusals::cannot_load(&origin.cloned().unwrap_or_default()))
}

fn misfit(wanted: Resources, most: Resources) -> Option<String> {
    [
        ("CPUs", wanted.cpus, SMALLEST.cpus, most.cpus),
        ("MiB of memory", wanted.memory_mib, SMALLEST.memory_mib, most.memory_mib),
        ("MiB of disk", wanted.disk_mib, SMALLEST.disk_mib, most.disk_mib),
    ]
    .into_iter()
    .find(|&(_, wanted, least, most)| !(least..=most).contains(&wanted))
    .map(|(what, wanted, least, most)| {
        format!("a sandbox here has {least} to {most} {what}, not {wanted}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn platform(hypervisor: &str) -> Option<Platform> {
        Some(Platform { hypervisor: hypervisor.into(), ..Platform::default() })
    }

    fn place(change: impl FnOnce(&mut PlaceRequest)) -> Result<String, Reason> {
        let node = |(id, hypervisor, room, memory_mib): (&str, &str, u32, u32)| {
            let largest = Some(Resources { memory_mib, ..SMALLEST });
            let info = NodeInfo { id: id.into(), room, largest, ..NodeInfo::default() };
            NodeStatus { info: Some(info), platform: platform(hypervisor) }
        };
        let nodes = [("big", "qemu", 2, 4096), ("roomy", "firecracker", 9, 1024)].map(node);
        let mut request =
            PlaceRequest { resources: Some(SMALLEST), count: 1, ..Default::default() };
        change(&mut request);
        choose(nodes.into(), &request).map_err(|error| Reason::of(&error).unwrap())
    }

    fn memory(memory_mib: u32) -> Option<Resources> {
        Some(Resources { memory_mib, ..SMALLEST })
    }

    #[test]
    fn the_node_with_the_layers_wins_while_it_has_room() {
        assert_eq!(place(|_| {}).unwrap(), "roomy");
        assert_eq!(place(|it| it.preferred_node_id = "big".into()).unwrap(), "big");
        assert_eq!(
            place(|it| (it.preferred_node_id, it.count) = ("big".into(), 3)).unwrap(),
            "roomy"
        );
    }

    #[test]
    fn a_sandbox_goes_only_where_it_fits_and_loads() {
        assert_eq!(place(|it| it.resources = memory(2048)).unwrap(), "big");
        assert_eq!(place(|it| it.resources = memory(8192)), Err(Reason::ImpossibleSize));
        assert_eq!(place(|it| it.resources = memory(1)), Err(Reason::ImpossibleSize));
        assert_eq!(place(|it| it.platform = platform("qemu")).unwrap(), "big");
        assert_eq!(place(|it| it.platform = platform("other")), Err(Reason::NoCompatibleNode));
    }

    #[test]
    fn a_node_local_snapshot_waits_for_its_node() {
        let placed = place(|it| (it.preferred_node_id, it.node_local) = ("gone".into(), true));
        assert_eq!(placed, Err(Reason::Unavailable));
    }
}
