//! `tree`.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use clap::Args;
use coppice_client::{Client, v1};

use crate::{
    output::{Format, to_json},
    snapshots, text,
};

#[derive(Args)]
pub struct Tree {
    /// Show only this snapshot or template and what came from it
    root: Option<String>,
}

impl Tree {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let root = match &self.root {
            Some(name) => Some(client.get_snapshot(name).await?.id),
            None => None,
        };
        let (snapshots, sandboxes) = tokio::try_join!(client.list_snapshots(), client.list())?;
        let mut users = HashMap::<_, Vec<_>>::new();
        for sandbox in &sandboxes {
            users.entry(&sandbox.snapshot_id).or_default().push(sandbox.id.as_str());
        }
        let users = |id| users.get(id).map_or(&[][..], Vec::as_slice);
        let branches = arrange(&snapshots, root.as_deref());
        if format.json {
            let entry = |Branch { snapshot, depth, total_bytes, .. }| {
                let mut entry = to_json::<v1::Snapshot>(snapshot);
                (entry["depth"], entry["total_bytes"]) =
                    (usize::into(depth), u64::into(total_bytes));
                entry["sandboxes"] = users(&snapshot.id).into();
                entry
            };
            return format.value(branches.into_iter().map(entry).collect());
        }
        let rows = branches.into_iter().map(|Branch { snapshot, drawing, total_bytes, .. }| {
            [
                drawing + &snapshot.id,
                snapshots::name(snapshot),
                text::bytes(snapshot.added_memory_bytes),
                text::bytes(snapshot.added_disk_bytes),
                text::bytes(total_bytes),
                match users(&snapshot.id) {
                    few @ ([] | [_]) => text::or_dash(few.concat()),
                    many => many.len().to_string(),
                },
                snapshots::notes(snapshot),
            ]
        });
        let heading = ["SNAPSHOT", "NAME", "+MEMORY", "+DISK", "TOTAL", "SANDBOXES", "NOTES"];
        Ok(text::columns(heading, rows).iter().try_for_each(text::line)?)
    }
}

struct Branch<'a> {
    snapshot: &'a v1::Snapshot,
    drawing: String,
    depth: usize,
    /// What it and the ancestors shown above it added.
    total_bytes: u64,
}

/// Depth first and oldest first, from a list that is newest first. An only child goes straight
/// below its parent, so that a checkpoint at every step does not run off the screen.
fn arrange<'a>(snapshots: &'a [v1::Snapshot], root: Option<&str>) -> Vec<Branch<'a>> {
    let known: HashSet<_> = snapshots.iter().map(|snapshot| &snapshot.id).collect();
    let mut children = HashMap::<_, Vec<_>>::new();
    for snapshot in snapshots {
        children.entry(&snapshot.parent_id).or_default().push(snapshot);
    }
    let is_root =
        |it: &&v1::Snapshot| root.map_or(!known.contains(&it.parent_id), |id| it.id == id);
    let top = |snapshot| Branch { snapshot, drawing: String::new(), depth: 0, total_bytes: 0 };
    let mut pending: Vec<_> = snapshots.iter().filter(is_root).map(top).collect();
    let mut branches = Vec::new();
    while let Some(mut branch) = pending.pop() {
        let v1::Snapshot { id, added_memory_bytes, added_disk_bytes, .. } = branch.snapshot;
        branch.total_bytes += added_memory_bytes + added_disk_bytes;
        let below = branch.drawing.replace("├─ ", "│  ").replace("└─ ", "   ");
        let children = children.remove(id).unwrap_or_default();
        for (newer, &snapshot) in children.iter().enumerate() {
            let joint = match newer {
                0 if children.len() == 1 && branch.depth > 0 => "",
                0 => "└─ ",
                _ => "├─ ",
            };
            let drawing = format!("{below}{joint}");
            pending.push(Branch { snapshot, drawing, depth: branch.depth + 1, ..branch });
        }
        branches.push(branch);
    }
    branches
}

#[test]
fn chains_stay_straight_and_orphans_become_roots() {
    let all =
        [("g", "gone"), ("f", "c"), ("e", "a"), ("d", "c"), ("c", "b"), ("b", "a"), ("a", "")];
    let all = all.map(|(id, parent)| v1::Snapshot {
        id: id.into(),
        parent_id: parent.into(),
        added_disk_bytes: 1,
        ..<_>::default()
    });
    let drawn = |root| -> Vec<_> {
        let line = |it: Branch| format!("{}{} {}", it.drawing, it.snapshot.id, it.total_bytes);
        arrange(&all, root).into_iter().map(line).collect()
    };
    assert_eq!(drawn(None), ["a 1", "├─ b 2", "│  c 3", "│  ├─ d 4", "│  └─ f 4", "└─ e 2", "g 1"]);
    assert_eq!(drawn(Some("c")), ["c 1", "├─ d 2", "└─ f 2"]);
}
