//! `snapshot` and `import`.

use std::{
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use coppice_client::{Client, Error, v1};
use tokio::{
    fs::File,
    io::{self, AsyncRead},
};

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
        or_dash(if snapshot.name.is_empty() { snapshot.image } else { snapshot.name }),
        or_dash(snapshot.sandbox_id),
        text::size(snapshot.resources),
        format!("{:.1} MiB", added / f64::from(1 << 20)),
        text::when(snapshot.created_at),
        notes.into_iter().flatten().collect::<Vec<_>>().join(" "),
    ]
}

#[derive(Args)]
pub struct Import {
    /// A tar, plain or gzipped, such as `docker export` writes, or an OCI layout's directory.
    /// `-` is standard input
    tar: PathBuf,
    /// The template's name. An earlier import of this name is replaced
    name: String,
    /// The tar is an image, as `docker save` writes it or as an OCI layout
    #[arg(long)]
    image: bool,
    /// Who runs commands unless they say [default: the image's user, or root]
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
        let Self { tar, name, image, user, shared, size } = self;
        let unreadable = || format!("cannot read {}", tar.display());
        let source: Box<dyn AsyncRead + Unpin> = if tar.as_os_str() == "-" {
            Box::new(io::stdin())
        } else if tar.is_dir() {
            Box::new(File::from_std(pack_layout(&tar).with_context(unreadable)?))
        } else {
            Box::new(File::open(&tar).await.with_context(unreadable)?)
        };
        let (user, resources) = (user.unwrap_or_default(), Some(size.into()));
        let image_archive = image || tar.is_dir();
        let options = v1::ImportOptions { name, user, shared, resources, image_archive };
        match client.import(options, source).await {
            Err(Error::Io(error)) => Err(error).with_context(unreadable),
            imported => Ok(text::line(imported?.id)?),
        }
    }
}

/// An OCI layout as a stream of tar. A failure cuts it short, which the server refuses.
fn pack_layout(layout: &Path) -> Result<std::fs::File> {
    ensure!(
        layout.join("index.json").is_file(),
        "a directory must be an OCI layout, with an index.json"
    );
    let ((reader, writer), layout) = (std::io::pipe()?, layout.to_owned());
    thread::spawn(move || {
        let mut tar = tar::Builder::new(writer);
        tar.sparse(false);
        if let Err(error) = tar.append_dir_all(".", &layout) {
            text::note(format_args!("packing {}: {error}", layout.display()));
        }
    });
    Ok(OwnedFd::from(reader).into())
}
