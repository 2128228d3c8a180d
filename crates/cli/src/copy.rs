//! `cp`.

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use clap::Args;
use coppice_client::{Client, Reason, Sandbox, Unpacking, v1};
use serde_json::json;
use tokio::{fs::File, io};

use crate::output::Format;

#[derive(Args)]
pub struct Copy {
    /// A local path, SANDBOX:PATH, or `-` for a tar on stdin. DIRECTORY/. copies what is in it
    source: String,
    /// The other of these. If it is a directory, the copy goes into it
    destination: String,
    /// Who owns what is copied in, and at whose home a relative PATH starts
    #[arg(short, long)]
    user: Option<String>,
    /// Refuse to unpack more than this here
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(Unpacking::default().max_bytes))]
    max_size: ByteSize,
    /// Keep links that lead outside the local destination. The guest chooses where they lead
    #[arg(long)]
    outward_links: bool,
}

impl Copy {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let at = |path: &str| v1::PathRequest {
            path: path.into(),
            user: self.user.clone().unwrap_or_default(),
            ..<_>::default()
        };
        let (source, destination) = (&*self.source, &*self.destination);
        let left_out = match (remote(source), remote(destination)) {
            (Some((id, path)), None) if destination == "-" => {
                return Ok(client.sandbox(id).read_archive(at(path), io::stdout()).await?);
            }
            (Some((id, path)), None) => self.download(client.sandbox(id), at(path)).await,
            (None, Some((id, path))) => {
                upload(source, client.sandbox(id), at(path)).await.map(|()| vec![])
            }
            _ => bail!(
                "exactly one side must be SANDBOX:PATH; begin a local name that has a colon with ./"
            ),
        };
        let left_out = left_out.with_context(|| format!("copying {source} to {destination}"))?;
        let links: Vec<_> = left_out.iter().map(|link| link.display().to_string()).collect();
        for link in &links {
            format.remark(format_args!("left out the link {link}; --outward-links keeps it"));
        }
        format.value(json!({ "left_out": links }))
    }

    async fn download(&self, sandbox: Sandbox, mut from: v1::PathRequest) -> Result<Vec<PathBuf>> {
        // The name is the user's, so that the guest cannot choose which local file is replaced.
        let (mut local, name) = (PathBuf::from(&self.destination), last_name(&from.path));
        let found = sandbox.stat_with(from.clone()).await?;
        let is_file = found.kind() != v1::FileKind::Directory;
        match name {
            Some(name) if local.is_dir() || (is_file && self.destination.ends_with('/')) => {
                std::fs::create_dir_all(&local)?;
                local.push(name);
            }
            _ => {}
        }
        if !found.link_target.is_empty() && found.kind() != v1::FileKind::Other {
            from.path = found.link_target;
        }
        let rules = Unpacking { max_bytes: self.max_size.0, outward_links: self.outward_links };
        Ok(sandbox.download_path_with(from, local, rules).await?)
    }
}

async fn upload(source: &str, sandbox: Sandbox, to: v1::PathRequest) -> Result<()> {
    let v1::PathRequest { mut path, user, .. } = to.clone();
    let existing = match sandbox.stat_with(to).await {
        Err(error) if error.reason() == Some(Reason::FileNotFound) => None,
        found => Some(found?).filter(|found| found.kind() == v1::FileKind::Directory),
    };
    let into_directory = existing.is_some() || (path.ends_with('/') && !Path::new(source).is_dir());
    path = existing.map_or(path, |directory| directory.path);
    if source == "-" {
        let header = v1::WriteArchiveRequest { path, user, ..<_>::default() };
        return Ok(sandbox.write_archive(header, io::stdin()).await?);
    }
    if let Some(name) = last_name(source).filter(|_| into_directory) {
        path = format!("{}/{name}", path.trim_end_matches('/'));
    }
    let file = File::open(source).await?;
    let metadata = file.metadata().await?;
    if metadata.is_dir() {
        let header = v1::WriteArchiveRequest { path, user, ..<_>::default() };
        return Ok(sandbox.upload_directory_with(source, header).await?);
    }
    let mode = metadata.is_file().then(|| metadata.permissions().mode() & 0o777);
    sandbox.upload_with(v1::WriteFileRequest { path, user, mode, ..<_>::default() }, file).await?;
    Ok(())
}

/// As for `scp`, a slash before the first colon makes a name local.
fn remote(argument: &str) -> Option<(&str, &str)> {
    argument.split_once(':').filter(|(id, _)| !id.is_empty() && !id.contains('/'))
}

/// `None` if the path stands for a directory's contents.
fn last_name(path: &str) -> Option<&str> {
    let name = path.trim_end_matches('/').rsplit('/').next();
    name.filter(|name| !matches!(*name, "" | "." | ".." | "~"))
}
