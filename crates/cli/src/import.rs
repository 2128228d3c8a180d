//! `import`.

use std::{
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use coppice_client::{Client, Error, v1};
use tokio::{
    fs::File,
    io::{self, AsyncRead},
};

use crate::{
    arguments::Size,
    output::{Format, to_json},
    text,
};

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
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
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
            imported => {
                let snapshot = imported?;
                format.either(to_json(&snapshot), &snapshot.id)
            }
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
