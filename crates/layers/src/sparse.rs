//! A hypervisor's memory diff: changed pages at their own offsets, and holes elsewhere.

use std::{fs::File, io, os::unix::fs::MetadataExt};

use nix::{
    errno::Errno,
    unistd::{Whence, lseek},
};

use crate::{
    BLOCK_BYTES, Error,
    extent::{Extent, Place},
};

/// Returns the file's size and its index.
pub(crate) fn scan(file: &File) -> Result<(u64, Vec<Extent>), Error> {
    let metadata = file.metadata()?;
    let size = metadata.len();
    if !metadata.is_file() {
        return Err(Error::NotADiff("it is not a regular file"));
    }
    if !size.is_multiple_of(BLOCK_BYTES) {
        return Err(Error::NotADiff("it ends inside a page"));
    }
    // Unchanged pages beside a changed one would turn into zeros.
    if metadata.blksize() > BLOCK_BYTES {
        return Err(Error::NotADiff("its filesystem has no holes as small as a page"));
    }

    let (mut index, mut position) = (Vec::new(), 0);
    while let Some(start) = seek(file, position, Whence::SeekData)?.filter(|&start| start < size) {
        let end = seek(file, start, Whence::SeekHole)?.filter(|&end| start < end && end <= size);
        let end = end.ok_or(Error::NotADiff("it is still changing"))?;
        let start = start - start % BLOCK_BYTES;
        position = end.next_multiple_of(BLOCK_BYTES);
        index.push(Extent { start, end: position, place: Place::At(start) });
    }
    Ok((size, index))
}

fn seek(file: &File, from: u64, whence: Whence) -> io::Result<Option<u64>> {
    match lseek(file, from as i64, whence) {
        Ok(offset) => Ok(Some(offset as u64)),
        Err(Errno::ENXIO) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}
