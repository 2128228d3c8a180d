//! Unpacks a root filesystem. The builder's root is the disk, so no link leads anywhere else.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufReader, Read},
    path::{Component, Path, PathBuf},
};

use coppice_proto::Reason;
use flate2::read::MultiGzDecoder;
use tonic::Status;

use super::entry;
use crate::errors::{invalid, reason};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const OTHER_FORMATS: [(&[u8], &str); 4] = [
    (b"\xfd7zXZ\0", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"BZh9", "bzip2"),
    (b"PK\x03\x04", "zip"),
];

pub fn unpack(mut input: impl Read, root: &Path) -> tonic::Result<()> {
    let mut magic = Vec::new();
    input.by_ref().take(6).read_to_end(&mut magic).map_err(|error| failure(root, error))?;
    if let Some((_, format)) = OTHER_FORMATS.iter().find(|(start, _)| magic.starts_with(start)) {
        return Err(invalid(format!("the archive is {format}; give a plain or gzipped tar")));
    }
    let mut input = magic.as_slice().chain(input);
    let mut input: Box<dyn Read> = match magic.starts_with(GZIP_MAGIC) {
        true => Box::new(BufReader::with_capacity(64 << 10, MultiGzDecoder::new(input))),
        false => Box::new(&mut input),
    };
    let mut path = root.to_owned();
    unpack_entries(Unended(&mut input), root, &mut path)
        // Reading to the end checks gzip's checksum.
        .and_then(|()| io::copy(&mut input, &mut io::sink()))
        .and_then(|_| Ok(nix::unistd::syncfs(File::open(root)?)?))
        .map_err(|error| failure(&path, error))
}

/// Leaves in `path` how far it came.
fn unpack_entries(input: impl Read, root: &Path, path: &mut PathBuf) -> io::Result<()> {
    let mut directory_times = BTreeMap::new();
    for item in tar::Archive::new(input).entries()? {
        let mut item = item?;
        if item.header().entry_type().is_pax_global_extensions() {
            continue;
        }
        *path = inside(root, &item.path()?)?;
        match entry::create(&mut item, path, root)? {
            Some(modified) => directory_times.insert(path.clone(), modified),
            None => directory_times.remove(path),
        };
    }
    // Last, because filling a directory changes its time. A later entry may have replaced one.
    let mut remaining = directory_times.iter().filter(|(directory, _)| directory.is_dir());
    remaining.try_for_each(|(directory, modified)| entry::set_time(directory, modified))
}

pub fn inside(root: &Path, name: &Path) -> io::Result<PathBuf> {
    let mut path = root.to_owned();
    for component in name.components() {
        match component {
            Component::Normal(part) => path.push(part),
            Component::ParentDir => return Err(io::Error::other(format!("{name:?} holds `..`"))),
            _ => {}
        }
    }
    Ok(path)
}

fn failure(path: &Path, error: io::Error) -> Status {
    // The tar reader quotes the bytes that it could not make sense of.
    let cause: String = error.to_string().chars().filter(|c| !c.is_control()).take(200).collect();
    let path: String = path.to_string_lossy().chars().take(200).collect();
    match reason(&error) {
        Reason::GuestFull => Reason::GuestFull
            .error(format!("the archive does not fit on the disk, at {path}: {cause}")),
        _ if error.raw_os_error() == Some(libc::EIO) => {
            Reason::Internal.error(format!("the disk failed, at {path}: {cause}"))
        }
        _ => invalid(format!("the archive is not a usable tar, at {path}: {cause}")),
    }
}

/// A whole tar ends with a block of zeroes, so its reader never meets the end of input.
struct Unended<R>(R);

impl<R: Read> Read for Unended<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(io::Error::other("it is truncated")),
            length => Ok(length),
        }
    }
}
