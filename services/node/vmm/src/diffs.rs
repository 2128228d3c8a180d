//! Where memory diffs wait for the disk server.
//!
//! The budget is a tmpfs of that size. So it needs no bookkeeping, and it still counts a diff that
//! the disk server has unlinked but not yet moved.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_proto::ids;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{Whence, lseek};

use crate::error::{Context, Result, needs};
use crate::{PAGE_BYTES, jail};

const EXTENSION: &str = "diff";

/// A directory that every jail sees. Only root can list it or add to it.
pub struct Shelf {
    pub path: PathBuf,
    pub name_in_jail: &'static str,
}

/// The shelves, in the order to try them.
pub struct Shelves(pub Vec<Shelf>);

impl Shelves {
    pub fn new(directory: &Path, budget_bytes: u64, spill: &Path) -> Result<Self> {
        let memory = Shelf { path: directory.join("diffs"), name_in_jail: "diffs" };
        jail::make_directory(&memory.path)?;
        // A size of zero would mean no limit.
        let options = format!("size={},huge=never,mode=711", budget_bytes.max(1));
        let flags = MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOSUID;
        mount(Some("tmpfs"), &memory.path, Some("tmpfs"), flags, Some(options.as_str()))
            .at("mount a tmpfs on", &memory.path)
            .map_err(needs("CAP_SYS_ADMIN"))?;
        let mut shelves = Self(vec![memory]);

        let spill = Shelf { path: spill.to_owned(), name_in_jail: "spill" };
        jail::make_directory(&spill.path)?;
        spill.remove_leftovers().at("clear", &spill.path)?;
        if keeps_holes(&spill.create(0)?.file).at("write to", &spill.path)? {
            shelves.0.push(spill);
        } else {
            let path = spill.path.display();
            tracing::warn!(%path, "no page-sized holes here, so captures over the budget will fail");
        }
        Ok(shelves)
    }
}

impl Drop for Shelves {
    fn drop(&mut self) {
        if let Err(error) = umount2(&self.0[0].path, MntFlags::MNT_DETACH) {
            tracing::warn!(%error, "cannot unmount the diffs' tmpfs");
        }
    }
}

impl Shelf {
    /// An empty file that only `uid` can open.
    pub fn create(&self, uid: u32) -> Result<Diff> {
        let name = format!("{}.{EXTENSION}", ids::random());
        let path = self.path.join(&name);
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        let diff = Diff {
            file: Arc::new(file.at("create", &path)?),
            path: DiffPath(path),
            path_in_jail: format!("/{}/{name}", self.name_in_jail),
        };
        fchown(&diff.file, Some(uid), Some(uid)).at("hand over", &diff.path.0)?;
        Ok(diff)
    }

    fn remove_leftovers(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == EXTENSION) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

/// A hole means "unchanged", so a filesystem that rounds holes, or makes them out of zeros, would
/// corrupt guests.
fn keeps_holes(file: &File) -> io::Result<bool> {
    let page = PAGE_BYTES as i64;
    file.set_len(1 << 20)?;
    file.write_all_at(&[0; PAGE_BYTES], PAGE_BYTES as u64)?;
    file.sync_all()?;
    Ok(lseek(file, 0, Whence::SeekData) == Ok(page)
        && lseek(file, page, Whence::SeekHole) == Ok(2 * page))
}

/// A diff that is being written.
pub struct Diff {
    pub file: Arc<File>,
    pub path_in_jail: String,
    path: DiffPath,
}

impl Diff {
    /// Closes the file, so that its space is free as soon as the disk server is done with it.
    pub fn finish(self) -> DiffPath {
        if let Err(error) = fchown(&self.file, Some(0), Some(0)) {
            tracing::warn!(%error, "cannot take a diff back from its hypervisor");
        }
        self.path
    }
}

/// Unlinks the diff when dropped, unless the disk server already has.
pub struct DiffPath(pub PathBuf);

impl DiffPath {
    pub fn is_taken(&self) -> bool {
        matches!(self.0.try_exists(), Ok(false))
    }
}

impl Drop for DiffPath {
    fn drop(&mut self) {
        jail::report_removal(&self.0, fs::remove_file(&self.0));
    }
}
