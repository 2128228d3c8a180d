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

use super::{Kind, pax::Extensions, tree::Tree};

pub fn create(
    entry: &mut Entry<impl Read>,
    extensions: Extensions,
    path: &Path,
    tree: &mut Tree,
    buffer: &mut [u8],
) -> io::Result<()> {
    let header = entry.header().clone();
    let kind = match header.entry_type() {
        // The oldest format marks a directory only by its name.
        EntryType::Regular if entry.path_bytes().ends_with(b"/") => EntryType::Directory,
        kind => kind,
    };
    let mut target = entry.link_name()?.unwrap_or_default().into_owned();
    if kind == EntryType::Link {
        target = tree.locate(&target)?;
        if target == path {
            return Ok(());
        }
    }
    let existing = tree.make_room(path, kind.is_dir())?;
    let node = |kind| {
        let (major, minor) = (header.device_major()?, header.device_minor()?);
        let device = makedev(major.unwrap_or(0).into(), minor.unwrap_or(0).into());
        io::Result::Ok(mknod(path, kind, Mode::empty(), device)?)
    };
    match kind {
        EntryType::Directory if existing => {
            xattr::list(path)?.try_for_each(|name| unless_foreign(xattr::remove(path, name)))?
        }
        EntryType::Directory => fs::create_dir(path)?,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let mut file = File::create_new(path)?;
            while let length @ 1.. = entry.read(buffer)? {
                file.write_all(&buffer[..length])?;
            }
        }
        EntryType::Link => return fs::hard_link(target, path),
        EntryType::Symlink => symlink(target, path)?,
        EntryType::Char => node(SFlag::S_IFCHR)?,
        EntryType::Block => node(SFlag::S_IFBLK)?,
        EntryType::Fifo => nix::unistd::mkfifo(path, Mode::empty())?,
        other => {
            return Err(io::Error::other(format!("entries of type {other:?} are not supported")));
        }
    }

    // In this order, because a change of owner clears setuid bits and capabilities.
    let id = |id: u64| u32::try_from(id).map_err(io::Error::other);
    let (uid, gid) = match tree.kind {
        Kind::Files { user, keep_owners: false } => user,
        _ => (id(header.uid()?)?, id(header.gid()?)?),
    };
    lchown(path, Some(uid), Some(gid))?;
    if !kind.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(header.mode()? & 0o7777))?;
    }
    for (name, value) in extensions.attributes {
        unless_foreign(xattr::set(path, name, &value))?;
    }
    let modified = match extensions.modified {
        Some(modified) => modified,
        None => TimeSpec::new(header.mtime()? as i64, 0),
    };
    if kind.is_dir() {
        tree.set_directory_time(path, modified);
        return Ok(());
    }
    set_time(path, &modified)
}

/// Passes over another system's attribute, such as `com.apple.provenance`, and one that this kind
/// of file cannot have.
fn unless_foreign(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EPERM)) => {
            Ok(())
        }
        result => result,
    }
}

pub fn set_time(path: &Path, time: &TimeSpec) -> io::Result<()> {
    Ok(utimensat(AT_FDCWD, path, time, time, UtimensatFlags::NoFollowSymlink)?)
}
