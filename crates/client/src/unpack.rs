//! Unpacks a tar that a hostile guest made.

use std::{
    cell::Cell,
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
    time::{Duration, SystemTime},
};

use tar::{Archive, Entry, EntryType};
use tempfile::NamedTempFile;

use crate::{Error, Result};

/// The headers of one entry, long names included, are held in memory.
const HEADER_BYTES: u64 = 64 << 10;
/// What an entry takes on a disk even if it is empty.
const ENTRY_BYTES: u64 = 4 << 10;
const REPORTED_LINKS: usize = 1000;

/// What a download may do. Whatever these say, it writes nothing outside its destination, and
/// drops owners, devices, and set-user-id and set-group-id bits.
#[derive(Clone, Copy, Debug)]
pub struct Unpacking {
    /// Of all files together, with 4 KiB more for each entry. By default 8 GiB.
    pub max_bytes: u64,
    /// Keep links that lead outside the destination. Whoever follows one later reads or writes a
    /// local path of the guest's choice.
    pub outward_links: bool,
}

impl Default for Unpacking {
    fn default() -> Self {
        Self { max_bytes: 8 << 30, outward_links: false }
    }
}

impl Unpacking {
    /// Returns the first links that were left out.
    pub(crate) fn directory(self, tar: impl Read, root: &Path) -> Result<Vec<PathBuf>> {
        fs::create_dir_all(root)?;
        let mut left_out = Vec::new();
        self.each(tar, |entry| {
            let name = inside(root, &entry.path()?)?;
            let (kind, path) = (entry.header().entry_type(), root.join(&name));
            match kind {
                _ if name.as_os_str().is_empty() => return Ok(true),
                EntryType::Directory | EntryType::Regular | EntryType::GNUSparse => {}
                EntryType::Symlink => {
                    let target = entry.link_name()?.unwrap_or_default();
                    if !self.outward_links && !leads_inside(&name, &target) {
                        left_out.extend((left_out.len() < REPORTED_LINKS).then_some(path));
                        return Ok(true);
                    }
                }
                EntryType::Link => {
                    let target = root.join(inside(root, &entry.link_name()?.unwrap_or_default())?);
                    // A second name for a symbolic link could lead somewhere else.
                    if target.is_symlink() {
                        left_out.extend((left_out.len() < REPORTED_LINKS).then_some(path));
                        return Ok(true);
                    }
                    let _ = fs::remove_file(&path);
                }
                _ => return Ok(true),
            }
            entry.unpack_in(root)?;
            let made = path.symlink_metadata()?;
            if made.is_dir() {
                // Otherwise it could be neither filled nor removed.
                let mode = made.permissions().mode() | 0o700;
                fs::set_permissions(path, Permissions::from_mode(mode))?;
            }
            Ok(true)
        })?;
        Ok(left_out)
    }

    /// The first entry goes to `path`, whatever the guest calls it.
    pub(crate) fn file(self, tar: impl Read, path: &Path) -> Result<Vec<PathBuf>> {
        let mut left_out = None;
        self.each(tar, |entry| {
            left_out = Some(vec![]);
            match entry.header().entry_type() {
                EntryType::Regular | EntryType::GNUSparse => {
                    let (mode, modified) = (entry.header().mode()?, entry.header().mtime()?);
                    if path.metadata().is_ok_and(|it| !it.is_file()) {
                        return copy_whole(entry, &File::create(path)?).map(|()| false);
                    }
                    // A download that fails leaves the old file as it was.
                    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
                    let draft = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
                    let file = draft.as_file();
                    copy_whole(entry, file)?;
                    file.set_permissions(Permissions::from_mode(mode & 0o777))?;
                    let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(modified));
                    time.map(|time| file.set_modified(time)).transpose()?;
                    draft.persist(path).map_err(io::Error::from)?;
                }
                EntryType::Symlink if self.outward_links => {
                    symlink(entry.link_name()?.unwrap_or_default(), path)?;
                }
                EntryType::Symlink => left_out = Some(vec![path.into()]),
                _ => left_out = None,
            }
            Ok(false)
        })?;
        left_out.ok_or_else(|| Error::Archive("it holds no file".into()))
    }

    /// Passes entries to `take`, within the limits, for as long as it returns true.
    fn each(
        self,
        tar: impl Read,
        mut take: impl FnMut(&mut Entry<Rationed>) -> Result<bool>,
    ) -> Result<()> {
        let (mut tar, ration, mut total) = (tar, Cell::new(HEADER_BYTES), 0_u64);
        let mut archive = Archive::new(Rationed { tar: &mut tar, ration: &ration });
        for entry in archive.entries()? {
            let mut entry = entry.map_err(|error| Error::Archive(error.to_string()))?;
            total = total.saturating_add(entry.size()).saturating_add(ENTRY_BYTES);
            if total > self.max_bytes {
                return Err(Error::Archive(format!("it holds over {} bytes", self.max_bytes)));
            }
            ration.set(entry.size());
            if !take(&mut entry)? {
                break;
            }
            // What `take` left unread must not count as the next entry's headers.
            io::copy(&mut entry, &mut io::sink())?;
            ration.set(HEADER_BYTES);
        }
        Ok(())
    }
}

struct Rationed<'a> {
    tar: &'a mut dyn Read,
    ration: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.tar.read(buffer)?;
        let left = self.ration.get().checked_sub(read as u64);
        self.ration.set(left.ok_or_else(|| io::Error::other("an entry's headers are too long"))?);
        Ok(read)
    }
}

/// `name` without its `.`s, if it is relative, never climbs, and passes through no link.
fn inside(root: &Path, name: &Path) -> Result<PathBuf> {
    let mut plain = PathBuf::new();
    for part in name.components().filter(|part| *part != Component::CurDir) {
        let through_link = !plain.as_os_str().is_empty() && root.join(&plain).is_symlink();
        if through_link || !matches!(part, Component::Normal(_)) {
            return Err(Error::Archive(format!("{name:?} could lead outside the destination")));
        }
        plain.push(part);
    }
    Ok(plain)
}

/// A link may climb to the root and then descend, perhaps through other such links. A `..` after a
/// descent could climb from wherever those lead.
fn leads_inside(link: &Path, target: &Path) -> bool {
    let mut parts = target.components().filter(|part| *part != Component::CurDir);
    let climbs = parts.clone().take_while(|part| *part == Component::ParentDir).count();
    climbs < link.components().count()
        && parts.by_ref().skip(climbs).all(|part| matches!(part, Component::Normal(_)))
}

fn copy_whole(entry: &mut Entry<Rationed>, mut file: &File) -> Result<()> {
    if io::copy(entry, &mut file)? != entry.size() {
        return Err(Error::Archive("it is cut short".into()));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
