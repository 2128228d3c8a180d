//! Describes a file.

use std::{
    collections::BTreeMap,
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use coppice_proto::{
    Reason,
    time::Timestamp,
    v1::{FileInfo, FileKind},
};

use super::paths;
use crate::{accounts::Accounts, errors::Explain};

pub const ATTRIBUTE_PREFIX: &str = "user.";

pub fn describe(path: &Path, accounts: &Accounts) -> tonic::Result<FileInfo> {
    let own = found(fs::symlink_metadata(path), path)?;
    let followed = own.is_symlink().then(|| fs::metadata(path).ok()).flatten();
    let target = followed.as_ref().unwrap_or(&own);
    let link_target = own.is_symlink().then(|| link_target(path)).flatten().unwrap_or_default();
    Ok(FileInfo {
        path: path.display().to_string(),
        kind: kind(target).into(),
        size: target.size(),
        mode: target.mode() & 0o7777,
        owner: accounts.user_name(own.uid()),
        group: accounts.group_name(own.gid()),
        modified_at: Some(Timestamp { seconds: own.mtime(), nanos: own.mtime_nsec() as i32 }),
        link_target: link_target.display().to_string(),
        attributes: attributes(path),
    })
}

/// To a reader, a path that leads through a file is as missing as any other.
pub fn found<T>(result: io::Result<T>, path: &Path) -> tonic::Result<T> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => {
            Err(Reason::FileNotFound.error(format!("{} does not exist", path.display())))
        }
        result => result.at(path),
    }
}

pub fn require_file(metadata: &Metadata, path: &Path) -> tonic::Result<()> {
    let what = match kind(metadata) {
        FileKind::File => return Ok(()),
        FileKind::Directory => "a directory",
        _ => "not a regular file",
    };
    Err(Reason::GuestRefused.error(format!("{} is {what}", path.display())))
}

pub fn require_directory(path: &Path) -> tonic::Result<()> {
    found(fs::metadata(path), path)?
        .is_dir()
        .then_some(())
        .ok_or_else(|| paths::not_a_directory(path))
}

fn kind(metadata: &Metadata) -> FileKind {
    match metadata.mode() & libc::S_IFMT {
        libc::S_IFREG => FileKind::File,
        libc::S_IFDIR => FileKind::Directory,
        _ => FileKind::Other,
    }
}

/// A broken link is followed for one step.
pub fn link_target(link: &Path) -> Option<PathBuf> {
    let one_step =
        || Some(paths::clean(&link.parent()?.canonicalize().ok()?.join(link.read_link().ok()?)));
    link.canonicalize().ok().or_else(one_step)
}

fn attributes(path: &Path) -> BTreeMap<String, String> {
    let attribute = |name: std::ffi::OsString| {
        let short = name.to_str()?.strip_prefix(ATTRIBUTE_PREFIX)?;
        let value = xattr::get_deref(path, &name).ok()??;
        Some((short.into(), String::from_utf8_lossy(&value).into()))
    };
    xattr::list_deref(path).into_iter().flatten().filter_map(attribute).collect()
}
