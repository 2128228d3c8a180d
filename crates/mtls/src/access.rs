//! Who may call what. Whatever is not listed is refused.

use coppice_proto::Role::{self, Gateway, Node, Scheduler, Snapshotd};

struct Rule {
    server: Role,
    /// After `coppice.`
    service: &'static str,
    /// Separated by spaces.
    methods: &'static str,
    callers: &'static [Role],
}

const fn on(
    server: Role,
    service: &'static str,
    methods: &'static str,
    callers: &'static [Role],
) -> Rule {
    Rule { server, service, methods, callers }
}

/// A node holds hostile guests, so it gets the least: it cannot call another node or a gateway.
#[rustfmt::skip]
const RULES: &[Rule] = &[
    on(Node, "internal.v1.Node", "Settle Delete", &[Gateway, Scheduler]),
    on(Node, "internal.v1.Node", "Launch Hold Store Pause Evict Resume Rollback", &[Gateway]),
    on(Node, "internal.v1.Node", "SetTimeout SetNetwork SetPausedRetention", &[Gateway]),
    on(Node, "internal.v1.Node", "Snapshot Import Pull", &[Gateway]),
    on(Node, "v1.Commands", "Exec Attach WriteStdin Kill Resize List", &[Gateway]),
    on(Node, "v1.Files", "Read Write Copy ReadArchive WriteArchive Stat List", &[Gateway]),
    on(Node, "v1.Files", "MakeDirectory Move Remove CreateWatch ReadWatch RemoveWatch", &[Gateway]),
    on(Node, "v1.Monitor", "GetMetrics GetLogs GetEnvironment", &[Gateway]),
    on(Node, "v1.Ports", "Tunnel", &[Gateway]),

    on(Scheduler, "internal.v1.Scheduler", "Report", &[Node]),
    on(Scheduler, "internal.v1.Scheduler", "Admit Place Describe Pulse", &[Gateway]),
    on(Scheduler, "internal.v1.Scheduler", "AcquireLease RenewLease ReleaseLease ListLeases", &[Gateway]),

    on(Snapshotd, "internal.v1.Catalog", "Publish", &[Node]),
    on(Snapshotd, "internal.v1.Catalog", "Resolve Keep List Delete", &[Gateway]),
    on(Snapshotd, "internal.v1.LayerStore", "Put Read", &[Gateway, Node]),
    on(Snapshotd, "internal.v1.LayerStore", "Missing Unreachable", &[Node]),

    on(Gateway, "internal.v1.Gateway", "StartBuild ReadBuild StopWork ListHolds", &[Gateway]),
];

pub fn allows(caller: Role, server: Role, path: &str) -> bool {
    let called = path.strip_prefix("/coppice.").and_then(|rest| rest.split_once('/'));
    let Some((service, method)) = called else { return false };
    RULES.iter().any(|rule| {
        (rule.server, rule.service) == (server, service)
            && rule.callers.contains(&caller)
            && rule.methods.split(' ').any(|listed| listed == method)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The paths of the calls that a file of `proto/coppice` declares.
    fn calls(file: &str) -> Vec<String> {
        let path = format!("{}/../../proto/coppice/{file}.proto", env!("CARGO_MANIFEST_DIR"));
        let text = std::fs::read_to_string(path).unwrap();
        let (mut package, mut service, mut calls) = ("", "", Vec::new());
        for line in text.lines() {
            match line.trim().split([' ', '(', ';']).collect::<Vec<_>>()[..] {
                ["package", name, ..] => package = name,
                ["service", name, ..] => service = name,
                ["rpc", name, ..] => calls.push(format!("/{package}.{service}/{name}")),
                _ => {}
            }
        }
        assert!(!calls.is_empty(), "{file}");
        calls
    }

    #[test]
    fn every_call_of_the_contracts_has_a_caller() {
        for (server, files) in [
            (Node, "internal/v1/node v1/commands v1/files v1/monitor v1/network"),
            (Scheduler, "internal/v1/scheduler"),
            (Snapshotd, "internal/v1/snapshotd"),
            (Gateway, "internal/v1/gateway"),
        ] {
            for call in files.split(' ').flat_map(calls) {
                assert!(Role::ALL.iter().any(|caller| allows(*caller, server, &call)), "{call}");
            }
        }
    }

    #[test]
    fn a_node_calls_no_node_or_gateway_and_snapshotd_calls_nobody() {
        for rule in RULES {
            assert!(!rule.callers.contains(&Snapshotd));
            assert!(!(rule.callers.contains(&Node) && matches!(rule.server, Node | Gateway)));
        }
    }

    #[test]
    fn what_is_not_listed_exactly_is_refused() {
        assert!(allows(Gateway, Node, "/coppice.internal.v1.Node/Pause"));
        assert!(!allows(Gateway, Scheduler, "/coppice.internal.v1.Node/Pause"));
        for method in ["", "Paus", "Pause/", "Pause Evict", "pause", "Unknown"] {
            assert!(!allows(Gateway, Node, &format!("/coppice.internal.v1.Node/{method}")));
        }
        assert!(!allows(Gateway, Node, "/coppice.internal.v1.Envd/Handshake"));
    }
}
