//! `snapshot`, `checkpoint`, `rollback` and `promote`.

use anyhow::Result;
use clap::{Args, Subcommand};
use coppice_client::{Client, v1};

use crate::{
    arguments::{Labelled, Pair, Queueing, pair},
    output::{Format, to_json},
    start::explaining_the_wait,
    text,
};

#[derive(Subcommand)]
pub enum Snapshot {
    /// Capture a sandbox durably, leaving it as it is, and print the snapshot's id
    Create(Capture),
    /// List snapshots, checkpoints and templates
    Ls {
        /// Only those of this sandbox
        #[arg(long)]
        sandbox: Option<String>,
        /// Only the checkpoints of this lease
        #[arg(long, value_name = "LEASE_ID")]
        lease: Option<String>,
        #[command(flatten)]
        labels: Labelled,
        /// Print ids only
        #[arg(short, long)]
        quiet: bool,
    },
    /// Delete snapshots. What was started from them is not affected
    Rm {
        /// Ids or template names
        #[arg(required = true, value_name = "SNAPSHOT")]
        ids: Vec<String>,
    },
}

impl Snapshot {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        match self {
            Self::Create(capture) => capture.run(client, format, false).await,
            Self::Ls { sandbox, lease, labels, quiet } => {
                let filter = v1::ListSnapshotsRequest {
                    sandbox_id: sandbox.unwrap_or_default(),
                    lease_id: lease.unwrap_or_default(),
                    labels: labels.into(),
                    ..<_>::default()
                };
                let heading = ["ID", "NAME", "SANDBOX", "SIZE", "ADDED", "CREATED", "NOTES"];
                format.table(quiet, heading, client.list_snapshots_with(filter).await?, row)
            }
            Self::Rm { ids } => {
                format.each(&ids, async |id| client.delete_snapshot(id).await).await
            }
        }
    }
}

fn row(snapshot: v1::Snapshot) -> [String; 7] {
    [
        snapshot.id.clone(),
        name(&snapshot),
        text::or_dash(&snapshot.sandbox_id),
        text::size(snapshot.resources),
        text::bytes(snapshot.added_memory_bytes.saturating_add(snapshot.added_disk_bytes)),
        text::when(snapshot.created_at),
        notes(&snapshot),
    ]
}

pub fn name(snapshot: &v1::Snapshot) -> String {
    text::or_dash(if snapshot.name.is_empty() { &snapshot.image } else { &snapshot.name })
}

pub fn notes(snapshot: &v1::Snapshot) -> String {
    let labels = text::labels(&snapshot.labels);
    let notes = [
        snapshot.disk_only.then_some("disk-only"),
        snapshot.node_local.then_some("checkpoint"),
        snapshot.shared.then_some("shared"),
        (!labels.is_empty()).then_some(&labels),
    ];
    notes.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[derive(Args)]
pub struct Capture {
    sandbox: String,
    /// Make it the template of this name
    #[arg(long)]
    name: Option<String>,
    /// Keep the files and not the processes
    #[arg(long)]
    disk_only: bool,
    /// A label to find it by
    #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = pair)]
    labels: Vec<Pair>,
    /// A repeat with this key prints the same snapshot
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
}

impl Capture {
    pub async fn run(self, client: &Client, format: Format, node_local: bool) -> Result<()> {
        let request = v1::CreateSnapshotRequest {
            name: self.name.unwrap_or_default(),
            disk_only: self.disk_only,
            node_local,
            labels: self.labels.into_iter().collect(),
            idempotency_key: self.idempotency_key.unwrap_or_default(),
            ..<_>::default()
        };
        let snapshot = client.sandbox(self.sandbox).snapshot_with(request).await?;
        format.either(to_json(&snapshot), &snapshot.id)
    }
}

#[derive(Args)]
pub struct Rollback {
    sandbox: String,
    /// An id or template name [default: the one that it last made, started from or was rolled back to]
    snapshot: Option<String>,
    #[command(flatten)]
    queueing: Queueing,
}

impl Rollback {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let sandbox = client.sandbox(self.sandbox);
        let snapshot = match self.snapshot {
            Some(snapshot) => snapshot,
            None => sandbox.info().await?.snapshot_id,
        };
        let queueing = Some(self.queueing.into());
        let request = v1::RollbackRequest { snapshot, queueing, ..<_>::default() };
        let rollback = async { format.value(to_json(&sandbox.rollback_with(request).await?)) };
        explaining_the_wait(client, format, rollback).await
    }
}

#[derive(Args)]
pub struct Promote {
    checkpoint: String,
    /// Make it the template of this name
    #[arg(long)]
    name: Option<String>,
}

impl Promote {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let snapshot = client.promote(&self.checkpoint, self.name.as_deref()).await?;
        format.either(to_json(&snapshot), &snapshot.id)
    }
}
