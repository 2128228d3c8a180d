//! Makes one entry of a tar. The tar crate's own way leaves out devices and most attributes.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{PermissionsExt, lchown, symlink},
    path::Path,
};

use nix::{
    fcntl::AT_FDCWD,
    sys::{
        stat::{Mode, SFlag, UtimensatFlags, makedev, mknod, utimensat},
        time::TimeSpec,
    },
};
use tar::{Entry, EntryType};

use super::pax::Extensions;

/// For a directory, returns the time to give it once it is full.
pub fn create(
    entry: &mut Entry<impl Read>,
    extensions: Extensions,
    path: &Path,
    root: &Path,
    buffer: &mut [u8],
) -> io::Result<Option<TimeSpec>> {
    let header = entry.header().clone();
    let kind = match header.entry_type() {
        // The oldest format marks a directory only by its name.
        EntryType::Regular if entry.path_bytes().ends_with(b"/") => EntryType::Directory,
        EntryType::XGlobalHeader => return io::copy(entry, &mut io::sink()).map(|_| None),
        kind => kind,
    };
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    if kind == EntryType::Link && super::archive::inside(root, &target)? == path {
        return Ok(None);
    }
    let existing = make_room(path, kind.is_dir())?;
    let node = |kind| {
        let (major, minor) = (header.device_major()?, header.device_minor()?);
        let device = makedev(major.unwrap_or(0).into(), minor.unwrap_or(0).into());
        io::Result::Ok(mknod(path, kind, Mode::empty(), device)?)
    };
    match kind {
        EntryType::Directory if existing => {}
        EntryType::Directory => fs::create_dir(path)?,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let mut file = File::create_new(path)?;
            while let length @ 1.. = entry.read(buffer)? {
                file.write_all(&buffer[..length])?;
            }
        }
        EntryType::Link => {
            return fs::hard_link(super::archive::inside(root, &target)?, path).map(|()| None);
        }
        EntryType::Symlink => symlink(target, path)?,
        EntryType::Char => node(SFlag::S_IFCHR)?,
        EntryType::Block => node(SFlag::S_IFBLK)?,
        EntryType::Fifo => nix::unistd::mkfifo(path, Mode::empty())?,
        other => {
            return Err(io::Error::other(format!("entries of type {other:?} are not supported")));
        }
    }

    // In this order, because a change of owner clears setuid bits and capabilities.
    let id = |id: u64| u32::try_from(id).map(Some).map_err(io::Error::other);
    lchown(path, id(header.uid()?)?, id(header.gid()?)?)?;
    if !kind.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(header.mode()? & 0o7777))?;
    }
    for (name, value) in extensions.attributes {
        match xattr::set(path, name, &value) {
            // Another system's, such as `com.apple.provenance`, or one that a link cannot have.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EPERM)) => {}
            result => result?,
        }
    }
    let modified = match extensions.modified {
        Some(modified) => modified,
        None => TimeSpec::new(header.mtime()? as i64, 0),
    };
    if kind.is_dir() { Ok(Some(modified)) } else { set_time(path, &modified).map(|()| None) }
}

pub fn set_time(path: &Path, time: &TimeSpec) -> io::Result<()> {
    Ok(utimensat(AT_FDCWD, path, time, time, UtimensatFlags::NoFollowSymlink)?)
}

/// A later entry replaces an earlier one, but directories merge. Says whether one was kept.
fn make_room(path: &Path, for_directory: bool) -> io::Result<bool> {
    match (fs::symlink_metadata(path), path.parent()) {
        (Ok(old), _) if old.is_dir() && for_directory => return Ok(true),
        (_, None) => return Err(io::Error::other("the root must be a directory")),
        (Ok(old), _) if old.is_dir() => fs::remove_dir_all(path)?,
        (Ok(_), _) => fs::remove_file(path)?,
        (Err(_), Some(parent)) if parent.is_dir() => {}
        (Err(_), Some(parent)) => fs::create_dir_all(parent)?,
    }
    Ok(false)
}
