//! The three shapes in which E2B shows a sandbox.

use coppice_proto::v1::{Sandbox, SandboxState};
use serde_json::{Value, json};

use super::network::EVERYWHERE;
use crate::wire::{ENVD_VERSION, non_empty, rfc3339, without_nulls};

/// What a client needs to use the sandbox.
pub fn handle(sandbox: &Sandbox, domain: &str) -> Value {
    let private = sandbox.network.as_ref().is_some_and(|network| network.private_ports);
    let own = json!({
        "domain": domain,
        "envdAccessToken": sandbox.access_token,
        "trafficAccessToken": private.then_some(&sandbox.traffic_token),
    });
    merged(identity(sandbox), without_nulls(own))
}

pub fn listed(sandbox: &Sandbox) -> Value {
    let paused = sandbox.state() == SandboxState::Paused;
    let retention = sandbox.lifecycle.and_then(|lifecycle| lifecycle.paused_retention);
    // The last two may be null, but must be there.
    let own = json!({
        "state": if paused { "paused" } else { "running" },
        "startedAt": rfc3339(sandbox.started_at),
        "endAt": rfc3339(if paused { sandbox.stopped_at } else { sandbox.deadline }),
        "diskSizeMB": sandbox.resources.unwrap_or_default().disk_mib,
        "metadata": sandbox.labels,
        "volumeMounts": [],
        "pausedRetentionSeconds": retention.map(|span| span.seconds),
        "expiresAt": sandbox.deadline.filter(|_| paused).map(|time| rfc3339(Some(time))),
    });
    merged(identity(sandbox), own)
}

pub fn detail(sandbox: &Sandbox, domain: &str) -> Value {
    let lifecycle = sandbox.lifecycle.unwrap_or_default();
    let network = sandbox.network.clone().unwrap_or_default();
    let offline = network.deny_out.iter().any(|rule| rule == EVERYWHERE);
    let paused = sandbox.state() == SandboxState::Paused;
    let own = json!({
        "domain": domain,
        "envdAccessToken": sandbox.access_token,
        "allowInternetAccess": !offline,
        "network": without_nulls(json!({
            "allowOut": network.allow_out,
            "denyOut": network.deny_out,
            "allowPublicTraffic": !network.private_ports,
            "maskRequestHost": non_empty(&network.proxy_host),
        })),
        "lifecycle": {
            "onTimeout": if lifecycle.pause_on_timeout { "pause" } else { "kill" },
            "autoResume": lifecycle.auto_resume,
        },
        "pauseMode": paused.then_some(if sandbox.disk_only { "filesystem" } else { "full" }),
    });
    merged(listed(sandbox), without_nulls(own))
}

fn identity(sandbox: &Sandbox) -> Value {
    let resources = sandbox.resources.unwrap_or_default();
    json!({
        "sandboxID": sandbox.id,
        "templateID": sandbox.template,
        "alias": sandbox.template,
        "clientID": "coppice",
        "envdVersion": ENVD_VERSION,
        "cpuCount": resources.cpus,
        "memoryMB": resources.memory_mib,
    })
}

fn merged(mut base: Value, more: Value) -> Value {
    if let (Some(base), Value::Object(more)) = (base.as_object_mut(), more) {
        base.extend(more);
    }
    base
}
