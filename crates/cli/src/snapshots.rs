//! `snapshot` and `import`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use coppice_client::{Client, Error, v1};
use tokio::{fs::File, io};

use crate::{
    arguments::{Size, for_each},
    text,
};

#[derive(Subcommand)]
pub enum Snapshot {
    /// Capture a sandbox, which stays as it is, and print the snapshot's id
    Create {
        sandbox: String,
        /// Make it the template of this name
        #[arg(long)]
        name: Option<String>,
        /// Keep the files and not the processes
        #[arg(long)]
        disk_only: bool,
        /// Keep it on its node alone, which is faster and not durable
        #[arg(long)]
        node_local: bool,
    },
    /// List snapshots and templates
    Ls {
        /// Only those of this sandbox
        #[arg(long)]
        sandbox: Option<String>,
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
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { sandbox, name, disk_only, node_local } => {
                let name = name.unwrap_or_default();
                let request =
                    v1::CreateSnapshotRequest { name, disk_only, node_local, ..<_>::default() };
                Ok(text::line(client.sandbox(sandbox).snapshot_with(request).await?.id)?)
            }
            Self::Ls { sandbox, quiet } => {
                let sandbox_id = sandbox.unwrap_or_default();
                let filter = v1::ListSnapshotsRequest { sandbox_id, ..<_>::default() };
                let rows = client.list_snapshots_with(filter).await?.into_iter().map(row);
                let heading = ["ID", "NAME", "SANDBOX", "SIZE", "ADDED", "CREATED", "NOTES"];
                Ok(text::table(quiet, heading, rows)?)
            }
            Self::Rm { ids } => for_each(&ids, async |id| client.delete_snapshot(id).await).await,
        }
    }
}

fn row(snapshot: v1::Snapshot) -> [String; 7] {
    let or_dash = |text: String| if text.is_empty() { "-".into() } else { text };
    let added = snapshot.added_memory_bytes as f64 + snapshot.added_disk_bytes as f64;
    let notes = [
        snapshot.disk_only.then_some("disk-only"),
        snapshot.node_local.then_some("node-local"),
        snapshot.shared.then_some("shared"),
    ];
    [
        snapshot.id,
        or_dash(snapshot.name),
        or_dash(snapshot.sandbox_id),
        text::size(snapshot.resources),
        format!("{:.1} MiB", added / f64::from(1 << 20)),
        text::when(snapshot.created_at),
        notes.into_iter().flatten().collect::<Vec<_>>().join(" "),
    ]
}

#[derive(Args)]
pub struct Import {
    /// A tar, plain or gzipped, such as `docker export` writes. `-` is standard input
    tar: PathBuf,
    /// The template's name. An earlier import of this name is replaced
    name: String,
    /// Who runs commands unless they say [default: root]
    #[arg(short, long)]
    user: Option<String>,
    /// Let every tenant start from it. Needs an administrator's key
    #[arg(long)]
    shared: bool,
    #[command(flatten, next_help_heading = "Size (default: 1 CPU, 512 MiB, 8 GiB of disk)")]
    size: Size,
}

impl Import {
    pub async fn run(self, client: &Client) -> Result<()> {
        let Self { tar, name, user, shared, size } = self;
        let user = user.unwrap_or_default();
        let options = v1::ImportOptions { name, user, shared, resources: Some(size.into()), ..Default::default() };
        let unreadable = || format!("cannot read {}", tar.display());
        let imported = if tar.as_os_str() == "-" {
            client.import(options, io::stdin()).await
        } else {
            client.import(options, File::open(&tar).await.with_context(unreadable)?).await
        };
        match imported {
            Err(Error::Io(error)) => Err(error).with_context(unreadable),
            imported => Ok(text::line(imported?.id)?),
        }
    }
}
