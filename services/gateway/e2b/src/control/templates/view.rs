//! The shapes in which E2B shows templates and builds.

use std::collections::BTreeMap;

use coppice_proto::{
    templates::DEFAULT_TAG,
    v1::{Build, BuildLogEntry, BuildState, LogKind, Template},
};
use serde_json::{Value, json};

use crate::wire::{ENVD_VERSION, rfc3339, without_nulls};

pub fn names(name: &str, tenant: &str) -> [String; 1] {
    [format!("{tenant}/{name}")]
}

/// Has the fields of both generations. Coppice does not count a template's uses.
pub fn template(template: &Template, tenant: &str) -> Value {
    let (default, newest) = (template.build(DEFAULT_TAG), template.builds.first());
    let shown = default.or(newest).cloned().unwrap_or_default();
    let resources = shown.resources.unwrap_or_default();
    let mut view = json!({
        "templateID": template.name,
        "names": names(&template.name, tenant),
        "aliases": [template.name],
        "public": template.shared,
        "isDefault": false,
        "createdAt": rfc3339(template.created_at),
        "updatedAt": rfc3339(newest.and_then(|build| build.finished_at.or(build.created_at))),
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
        "buildCount": template.builds.len(),
        "buildID": shown.id,
        "buildStatus": status(&shown),
        "cpuCount": resources.cpus,
        "memoryMB": resources.memory_mib,
        "diskSizeMB": resources.disk_mib,
        "envdVersion": ENVD_VERSION,
    });
    if let Some(default) = default {
        view["defaultBuild"] = build(template, default);
    }
    view
}

pub fn build(template: &Template, build: &Build) -> Value {
    let resources = build.resources.unwrap_or_default();
    without_nulls(json!({
        "buildID": build.id,
        "status": status(build),
        "tags": template.tags_of(build).collect::<Vec<_>>(),
        "createdAt": rfc3339(build.created_at),
        "updatedAt": rfc3339(build.finished_at.or(build.created_at)),
        "finishedAt": build.finished_at.map(|time| rfc3339(Some(time))),
        "cpuCount": resources.cpus,
        "memoryMB": resources.memory_mib,
        "diskSizeMB": resources.disk_mib,
        "envdVersion": ENVD_VERSION,
    }))
}

/// E2B shows a tag from the start of its build, which is how Harbor finds a build to wait for.
pub fn tags(template: &Template) -> Vec<Value> {
    let unfinished = template.builds.iter().filter(|build| !build.is_finished());
    let promised = unfinished
        .flat_map(|it| it.wanted_tags.iter().map(move |tag| (tag, (&it.id, it.created_at))));
    let assigned = template.tags.iter().map(|(name, tag)| (name, (&tag.build_id, tag.assigned_at)));
    let all: BTreeMap<_, _> = promised.chain(assigned).collect();
    let view = |(tag, (id, time))| json!({ "tag": tag, "buildID": id, "createdAt": rfc3339(time) });
    all.into_iter().map(view).collect()
}

pub fn status(build: &Build) -> &'static str {
    match build.state() {
        BuildState::Unspecified | BuildState::Waiting => "waiting",
        BuildState::Building => "building",
        BuildState::Ready => "ready",
        BuildState::Failed => "error",
    }
}

pub fn log_entry(entry: &BuildLogEntry) -> Value {
    json!({
        "timestamp": rfc3339(entry.time),
        "level": if entry.kind() == LogKind::Failure { "error" } else { "info" },
        "step": entry.stage,
        "message": entry.text,
    })
}
