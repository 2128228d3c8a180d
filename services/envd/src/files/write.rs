//! Writes a file once all of it has arrived, so that a broken upload changes nothing.
//!
//! Until then the data waits in memory or, if large, in a file without a name. An existing file
//! keeps its inode, so its hard links, open descriptors and watchers all see the new content.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    io::{self, Seek, Write},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
    time::SystemTime,
};

use bytes::Bytes;
use coppice_proto::v1::{FileInfo, WriteFileRequest};
use nix::{
    errno::Errno,
    fcntl::{AT_FDCWD, AtFlags, FallocateFlags, fallocate},
    unistd::linkat,
};
use parking_lot::Mutex;
use tonic::Result;
use xattr::FileExt;

use super::{
    info::{self, ATTRIBUTE_PREFIX},
    paths::Caller,
};
use crate::errors::{Explain, invalid};

/// With their bookkeeping, attributes must fit in one block of the filesystem.
const MAX_ATTRIBUTE_BYTES: usize = 4096;
const DEFAULT_MODE: u32 = 0o644;

/// Two uploads to one file take turns, so that it ends up as one or the other.
static TURNS: [Mutex<()>; 16] = [const { Mutex::new(()) }; 16];

pub struct Upload {
    caller: Caller,
    path: PathBuf,
    /// Where `path` leads, if it is a link.
    target: PathBuf,
    mode: Option<u32>,
    attributes: BTreeMap<String, String>,
    staged: Option<File>,
}

impl Upload {
    pub fn new(caller: Caller, request: WriteFileRequest) -> Result<Self> {
        let WriteFileRequest { path, mode, attributes, .. } = request;
        if mode.is_some_and(|mode| mode > 0o7777) {
            return Err(invalid("the mode has more than permission bits"));
        }
        let named = |name: &String| (1..=250).contains(&name.len()) && !name.contains('\0');
        let bytes: usize = attributes.iter().map(|(name, value)| name.len() + value.len()).sum();
        if bytes > MAX_ATTRIBUTE_BYTES || !attributes.keys().all(named) {
            return Err(invalid(
                "attributes need names of 1 to 250 bytes, and at most 4096 bytes in all",
            ));
        }
        let path = caller.resolve_named(&path)?;
        if let Ok(existing) = fs::metadata(&path) {
            info::require_file(&existing, &path)?;
        }
        let target =
            path.is_symlink().then(|| info::link_target(&path)).flatten().unwrap_or(path.clone());
        Ok(Self { caller, path, target, mode, attributes, staged: None })
    }

    pub fn stage(&mut self, chunks: &[Bytes]) -> Result<()> {
        let file = match &mut self.staged {
            Some(file) => file,
            empty => {
                let directory = self.target.ancestors().skip(1).find(|parent| parent.is_dir());
                let mut options = File::options();
                options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
                empty.insert(options.open(directory.unwrap_or(Path::new("/"))).at(&self.path)?)
            }
        };
        chunks.iter().try_for_each(|chunk| file.write_all(chunk)).at(&self.path)
    }

    pub fn finish(mut self, mut last: &[Bytes]) -> Result<FileInfo> {
        if self.staged.is_some() {
            self.stage(std::mem::take(&mut last))?;
        }
        self.caller.make_parents(&self.target)?;
        self.commit(last).at(&self.path)?;
        info::describe(&self.path, &self.caller.accounts)
    }

    fn commit(&self, chunks: &[Bytes]) -> io::Result<()> {
        match self.create(chunks, DEFAULT_MODE) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => return created,
        }
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        match File::options().write(true).custom_flags(flags).open(&self.target) {
            // A running program cannot be written, but its name can be given to another file.
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy => {
                let mode = fs::metadata(&self.target)?.mode() & 0o777;
                fs::remove_file(&self.target)?;
                self.create(chunks, mode)
            }
            file => self.overwrite(&file?, chunks),
        }
    }

    fn create(&self, chunks: &[Bytes], default_mode: u32) -> io::Result<()> {
        let mode = self.mode.unwrap_or(default_mode);
        let filled = if let Some(staged) = &self.staged {
            linkat(staged.as_fd(), "", AT_FDCWD, &self.target, AtFlags::AT_EMPTY_PATH)?;
            // Through its new name, so that watchers hear that this name was written.
            let file = File::open(&self.target)?;
            self.label(&file, mode).and_then(|()| file.set_modified(SystemTime::now()))
        } else {
            let mut file = File::options()
                .write(true)
                .create_new(true)
                .mode(mode & 0o777)
                .open(&self.target)?;
            self.label(&file, mode)
                .and_then(|()| chunks.iter().try_for_each(|chunk| file.write_all(chunk)))
        };
        filled.inspect_err(|_| drop(fs::remove_file(&self.target)))
    }

    fn overwrite(&self, mut file: &File, chunks: &[Bytes]) -> io::Result<()> {
        let _turn = TURNS[file.metadata()?.ino() as usize % TURNS.len()].lock();
        let old = file.metadata()?;
        let length = match &self.staged {
            Some(staged) => staged.metadata()?.len(),
            None => chunks.iter().map(|chunk| chunk.len() as u64).sum(),
        };
        // Finds a full disk while the old content is still whole. Not every filesystem can.
        if length > old.blocks() * 512
            && fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, length as i64)
                == Err(Errno::ENOSPC)
        {
            file.set_len(old.len())?;
            return Err(Errno::ENOSPC.into());
        }
        if let Some(mut staged) = self.staged.as_ref() {
            staged.rewind()?;
            io::copy(&mut staged, &mut file)?;
        }
        chunks.iter().try_for_each(|chunk| file.write_all(chunk))?;
        if length < old.len() {
            file.set_len(length)?;
        }
        // A file that changes hands does not keep its setuid and setgid bits.
        let kept = if old.uid() == self.caller.user.uid { 0o7777 } else { 0o777 };
        self.label(file, self.mode.unwrap_or(old.mode() & kept))
    }

    /// Sets owner, mode and attributes, each only if it differs.
    fn label(&self, file: &File, mode: u32) -> io::Result<()> {
        let (uid, gid) = (self.caller.user.uid, self.caller.user.gid);
        let old = file.metadata()?;
        if (old.uid(), old.gid()) != (uid, gid) {
            match fchown(file, Some(uid), Some(gid)) {
                // Files in `/proc` have no owner to change.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                result => result?,
            }
        }
        if old.mode() & 0o7777 != mode || mode > 0o777 {
            file.set_permissions(Permissions::from_mode(mode))?;
        }
        for name in file.list_xattr().into_iter().flatten() {
            if name.as_encoded_bytes().starts_with(ATTRIBUTE_PREFIX.as_bytes()) {
                file.remove_xattr(name)?;
            }
        }
        let mut attributes = self.attributes.iter();
        attributes.try_for_each(|(name, value)| {
            file.set_xattr(format!("{ATTRIBUTE_PREFIX}{name}"), value.as_bytes())
        })
    }
}
