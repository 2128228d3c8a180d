//! Docker's `COPY`. The tar is unpacked aside, and what was asked for is renamed into place.

use std::{
    fs::{self, Permissions},
    io::Read,
    os::unix::fs::{PermissionsExt, lchown},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use coppice_proto::{Reason, v1::CopyRequest};
use glob::Pattern;
use tonic::Result;

use super::paths::{self, Caller};
use crate::{
    errors::{Explain, invalid},
    unpack::{Kind, unpack},
};

pub fn copy(mut caller: Caller, request: &CopyRequest, tar: impl Read) -> Result<()> {
    let destination = caller.resolve_named(&request.destination)?;
    if !request.owner.is_empty() {
        caller.user = caller.accounts.user(&request.owner)?;
    }
    let aside = Aside::new()?;
    unpack(tar, &aside.0, Kind::Root)?;
    let found = request.sources.iter().map(|source| aside.find(source));
    let found = found.collect::<Result<Vec<_>>>()?.concat();
    if found.is_empty() {
        let sources = request.sources.join(" ");
        return Err(
            Reason::FileNotFound.error(format!("nothing in the tar matches {sources:.200}"))
        );
    }
    adopt(&aside.0, &caller, request.mode)?;

    let last_part = request.destination.rsplit('/').next().unwrap_or_default();
    let into_directory =
        ["", ".", ".."].contains(&last_part) || found.len() > 1 || destination.is_dir();
    // A pattern can match a directory and what is in it, which has then been moved already.
    for source in found.iter().filter(|source| source.symlink_metadata().is_ok()) {
        let target = match source.file_name() {
            Some(name) if into_directory && !is_directory(source) => destination.join(name),
            _ => destination.clone(),
        };
        caller.make_parents(&target)?;
        if is_directory(source) {
            caller.make_directory(&target)?;
        }
        merge(source, &target)?;
    }
    Ok(())
}

/// A directory on the root disk, removed when this is dropped.
struct Aside(PathBuf);

impl Aside {
    fn new() -> Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let path =
            PathBuf::from(format!("/.coppice-copy-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        // A snapshot of the disk alone may have caught an earlier one.
        let _ = fs::remove_dir_all(&path);
        fs::create_dir(&path).at(&path)?;
        Ok(Self(path))
    }

    fn find(&self, source: &str) -> Result<Vec<PathBuf>> {
        let source = source.strip_suffix("**").filter(|it| it.ends_with('/')).unwrap_or(source);
        let source = paths::clean(source.as_ref());
        let source = source.strip_prefix("/").unwrap_or(&source);
        let exact: PathBuf = self.0.join(source).components().collect();
        if exact.symlink_metadata().is_ok() {
            return Ok(vec![exact]);
        }
        let root = Pattern::escape(&self.0.to_string_lossy());
        let pattern = if source == "**" { root } else { format!("{root}/{}", source.display()) };
        let found = glob::glob(&pattern)
            .map_err(|error| invalid(format!("{}: {}", source.display(), error.msg)))?;
        Ok(found.flatten().collect())
    }
}

impl Drop for Aside {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn is_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_dir())
}

fn children(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(directory).at(directory)?;
    entries.map(|entry| Ok(entry.at(directory)?.path())).collect()
}

/// Gives everything under `root` its owner and mode.
fn adopt(root: &Path, caller: &Caller, mode: Option<u32>) -> Result<()> {
    let mut left = children(root)?;
    while let Some(path) = left.pop() {
        let before = path.symlink_metadata().at(&path)?;
        lchown(&path, Some(caller.user.uid), Some(caller.user.gid)).at(&path)?;
        if !before.is_symlink() {
            // Even an unchanged mode, since a change of owner clears setuid bits.
            let permissions = mode.map_or(before.permissions(), Permissions::from_mode);
            fs::set_permissions(&path, permissions).at(&path)?;
        }
        if before.is_dir() {
            left.extend(children(&path)?);
        }
    }
    Ok(())
}

/// A directory that exists, or a link to one such as `/bin`, stays as it is and gains entries.
fn merge(source: &Path, target: &Path) -> Result<()> {
    let mut left = vec![(source.to_owned(), target.to_owned())];
    while let Some((source, target)) = left.pop() {
        if is_directory(&source) && target.is_dir() {
            for child in children(&source)? {
                let place = target.join(child.file_name().unwrap_or_default());
                left.push((child, place));
            }
        } else {
            fs::rename(&source, &target).at(&target)?;
        }
    }
    Ok(())
}
