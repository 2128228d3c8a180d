//! Makes a tar one chunk at a time, in GNU's format, which has room for any name and size.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::{self, File, Metadata},
    io::{self, Read, Take},
    os::unix::{
        ffi::OsStringExt,
        fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use coppice_proto::{CHUNK_BYTES, Reason, v1::ArchiveChunk};
use tar::{EntryType, Header};
use tonic::Result;

use super::{Batches, info};
use crate::errors::Explain;

const BLOCK_BYTES: usize = 512;
const NAME_BYTES: usize = 100;

pub struct Packer {
    /// Names in the tar are relative to this.
    base: PathBuf,
    device: u64,
    /// Taken by the first chunk.
    directory: bool,
    /// The next is last.
    left: Vec<PathBuf>,
    /// The first name of each inode that has several.
    linked: HashMap<(u64, u64), Vec<u8>>,
    /// The file whose content is due, and the padding after it.
    content: Option<(PathBuf, Take<File>, usize)>,
}

impl Packer {
    pub fn open(path: PathBuf) -> Result<Self> {
        let metadata = info::found(fs::symlink_metadata(&path), &path)?;
        let directory = metadata.is_dir();
        let (base, left) = match path.parent().filter(|_| !directory) {
            Some(parent) => {
                if !metadata.is_symlink() {
                    info::require_file(&metadata, &path)?;
                }
                (parent.into(), vec![path])
            }
            None => (path.clone(), children(&path).at(&path)?),
        };
        let (device, linked) = (metadata.dev(), HashMap::new());
        Ok(Self { base, device, directory, left, linked, content: None })
    }

    /// Writes nothing unless it succeeds.
    fn begin(&mut self, path: &Path, tar: &mut Vec<u8>) -> io::Result<()> {
        let metadata = fs::symlink_metadata(path)?;
        let mut name = bytes(path.strip_prefix(&self.base).unwrap_or(path).into());
        let (mut size, mut target) = (0, Vec::new());
        let kind = if metadata.is_dir() {
            // Other mounts stay out: `/proc` has no end.
            if metadata.dev() == self.device {
                self.left.extend(children(path)?);
            }
            name.push(b'/');
            EntryType::Directory
        } else if metadata.is_symlink() {
            target = bytes(fs::read_link(path)?);
            EntryType::Symlink
        } else if metadata.is_file() {
            let flags = libc::O_NONBLOCK | libc::O_NOCTTY | libc::O_NOFOLLOW;
            let file = File::options().read(true).custom_flags(flags).open(path)?;
            if let Some(first) = self.earlier_name(&metadata, &name) {
                target = first;
                EntryType::Link
            } else {
                size = metadata.len();
                self.content = Some((path.into(), file.take(size), padding(size)));
                EntryType::Regular
            }
        } else {
            return Ok(());
        };
        for (kind, text) in [(EntryType::GNULongLink, &target), (EntryType::GNULongName, &name)] {
            if text.len() >= NAME_BYTES {
                let size = text.len() as u64 + 1;
                tar.extend(header(kind, b"././@LongLink", b"", size, &metadata).as_bytes());
                tar.extend(text);
                tar.resize(tar.len() + 1 + padding(size), 0);
            }
        }
        tar.extend(header(kind, &name, &target, size, &metadata).as_bytes());
        Ok(())
    }

    fn earlier_name(&mut self, metadata: &Metadata, name: &[u8]) -> Option<Vec<u8>> {
        match self.linked.entry((metadata.dev(), metadata.ino())) {
            Entry::Occupied(first) if metadata.nlink() > 1 => return Some(first.get().clone()),
            Entry::Vacant(none) if metadata.nlink() > 1 => drop(none.insert(name.into())),
            _ => {}
        }
        None
    }
}

impl Batches for Packer {
    type Batch = ArchiveChunk;

    fn next_batch(&mut self) -> Result<(ArchiveChunk, bool)> {
        let (mut tar, mut more) = (Vec::new(), true);
        while more && tar.len() < CHUNK_BYTES {
            if let Some((path, file, padding)) = &mut self.content {
                let room = (CHUNK_BYTES - tar.len()) as u64;
                let read = file.by_ref().take(room).read_to_end(&mut tar).at(path)?;
                if file.limit() == 0 {
                    tar.resize(tar.len() + *padding, 0);
                    self.content = None;
                } else if read == 0 {
                    let message = format!("{} shrank while it was read", path.display());
                    return Err(Reason::GuestRefused.error(message));
                }
            } else if let Some(path) = self.left.pop() {
                match self.begin(&path, &mut tar) {
                    Err(gone) if gone.kind() == io::ErrorKind::NotFound => {}
                    begun => begun.at(&path)?,
                }
            } else {
                tar.resize(tar.len() + 2 * BLOCK_BYTES, 0);
                more = false;
            }
        }
        Ok((
            ArchiveChunk { data: tar.into(), directory: std::mem::take(&mut self.directory) },
            more,
        ))
    }
}

/// Names go in byte for byte. The tar crate's setters would tidy them.
fn header(kind: EntryType, name: &[u8], target: &[u8], size: u64, metadata: &Metadata) -> Header {
    let mut header = Header::new_gnu();
    let fields = header.as_old_mut();
    for (field, text) in [(&mut fields.name, name), (&mut fields.linkname, target)] {
        field.iter_mut().zip(text).for_each(|(place, byte)| *place = *byte);
    }
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(metadata.mode() & 0o7777);
    header.set_uid(metadata.uid().into());
    header.set_gid(metadata.gid().into());
    header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    header.set_cksum();
    header
}

fn children(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(directory)?.map(|entry| Ok(entry?.path()));
    let mut children = entries.collect::<io::Result<Vec<_>>>()?;
    children.sort_unstable_by(|a, b| b.cmp(a));
    Ok(children)
}

fn padding(size: u64) -> usize {
    (size.wrapping_neg() % BLOCK_BYTES as u64) as usize
}

fn bytes(path: PathBuf) -> Vec<u8> {
    path.into_os_string().into_vec()
}
