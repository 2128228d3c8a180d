//! Unpacks a root filesystem or some files, or applies an OCI layer.

mod entry;
mod pax;
#[cfg(test)]
mod tests;
mod tree;

use std::{
    cell::RefCell,
    fs::{self, File},
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
};

use coppice_proto::{CHUNK_BYTES, Reason};
use flate2::read::MultiGzDecoder;
use nix::unistd::syncfs;
use tonic::Status;

use self::{pax::Extensions, tree::Tree};
use crate::errors::{invalid, reason};

const MAX_HEADER_BYTES: usize = 1 << 20;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const OTHER_FORMATS: [(&[u8], &str); 4] = [
    (b"\xfd7zXZ\0", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"BZh9", "bzip2"),
    (b"PK\x03\x04", "zip"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Root,
    Layer,
    /// Into a running guest's directory, which stays as it is. `user` is a uid and a gid, and owns
    /// whatever does not keep the tar's owner.
    Files {
        user: (u32, u32),
        keep_owners: bool,
    },
}

impl Kind {
    fn is_files(self) -> bool {
        matches!(self, Self::Files { .. })
    }
}

pub fn unpack(mut input: impl Read, root: &Path, kind: Kind) -> tonic::Result<()> {
    let mut magic = Vec::new();
    input.by_ref().take(6).read_to_end(&mut magic).map_err(|error| failure(root, kind, error))?;
    if let Some((_, format)) = OTHER_FORMATS.iter().find(|(start, _)| magic.starts_with(start)) {
        return Err(invalid(format!("the archive is {format}; give a plain or gzipped tar")));
    }
    let mut input = magic.as_slice().chain(input);
    let mut input: Box<dyn Read> = match magic.starts_with(GZIP_MAGIC) {
        true => Box::new(BufReader::with_capacity(64 << 10, MultiGzDecoder::new(input))),
        false => Box::new(&mut input),
    };
    let mut path = root.to_owned();
    unpack_entries(&mut input, root, kind, &mut path)
        // Reading to the end checks gzip's checksum.
        .and_then(|()| io::copy(&mut input, &mut io::sink()))
        .and_then(|_| if kind.is_files() { Ok(()) } else { Ok(syncfs(File::open(root)?)?) })
        .map_err(|error| failure(&path, kind, error))
}

/// Leaves in `path` how far it came.
fn unpack_entries(input: impl Read, root: &Path, kind: Kind, path: &mut PathBuf) -> io::Result<()> {
    // All that a fresh filesystem holds, and no part of the image.
    if !kind.is_files() && fs::read_dir(root)?.count() == 1 {
        let _ = fs::remove_dir(root.join("lost+found"));
    }
    let (mut tree, is_layer) = (Tree::new(root, kind), kind == Kind::Layer);
    let mut buffer = vec![0; CHUNK_BYTES];
    let headers = RefCell::new(Some(Vec::new()));
    for item in
        tar::Archive::new(Tap { input, headers: &headers, needs_end: !is_layer }).entries()?
    {
        let mut item = item?;
        *path = tree.locate(&item.path()?)?;
        let extensions = Extensions::parse(&headers.take().unwrap_or_default())?;
        let entry_type = item.header().entry_type();
        let is_device = entry_type.is_block_special() || entry_type.is_character_special();
        if !(entry_type.is_pax_global_extensions()
            || kind.is_files() && (is_device || entry_type.is_dir() && path == root)
            || is_layer && tree.white_out(path)?)
        {
            entry::create(&mut item, extensions, path, &mut tree, &mut buffer)?;
        }
        while item.read(&mut buffer)? > 0 {}
        headers.replace(Some(Vec::new()));
    }
    tree.finish()
}

fn failure(path: &Path, kind: Kind, error: io::Error) -> Status {
    // The tar reader quotes the bytes that it could not make sense of.
    let cause: String = error.to_string().chars().filter(|c| !c.is_control()).take(200).collect();
    let path: String = path.to_string_lossy().chars().take(200).collect();
    match reason(&error) {
        Reason::GuestFull => Reason::GuestFull
            .error(format!("the archive does not fit on the disk, at {path}: {cause}")),
        _ if kind.is_files() && error.raw_os_error().is_some() => {
            Reason::GuestRefused.error(format!("{path}: {cause}"))
        }
        _ if error.raw_os_error() == Some(libc::EIO) => {
            Reason::Internal.error(format!("the disk failed, at {path}: {cause}"))
        }
        _ => invalid(format!("the archive is not a usable tar, at {path}: {cause}")),
    }
}

/// Stands between the input and the tar reader.
struct Tap<'a, R> {
    input: R,
    /// Set between entries, to keep what is read there.
    headers: &'a RefCell<Option<Vec<u8>>>,
    /// A layer's digest shows that it is whole, and some tools stop right after the last entry.
    needs_end: bool,
}

impl<R: Read> Read for Tap<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        // A whole tar ends with a block of zeroes, so its reader never meets the end of input.
        if length == 0 && !buffer.is_empty() {
            let padding = |read: &Vec<u8>| read.iter().all(|&byte| byte == 0);
            if self.needs_end || !self.headers.borrow().as_ref().is_some_and(padding) {
                return Err(io::Error::other("it is truncated"));
            }
            buffer.fill(0);
            return Ok(buffer.len());
        }
        if let Some(headers) = &mut *self.headers.borrow_mut() {
            headers.extend_from_slice(&buffer[..length]);
            if headers.len() > MAX_HEADER_BYTES {
                return Err(io::Error::other("an entry's headers are over 1 MiB"));
            }
        }
        Ok(length)
    }
}
