//! Reads a file one chunk at a time. Its stated size is not trusted: `/proc` says zero.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::PathBuf,
};

use coppice_proto::{
    CHUNK_BYTES,
    v1::{FileChunk, FileInfo, ReadFileRequest},
};
use nix::errno::Errno;
use tonic::Result;

use super::{Batches, info, paths::Caller};
use crate::errors::Explain;

const PAGE_BYTES: usize = 4096;

pub struct Download {
    path: PathBuf,
    file: File,
    left: u64,
    /// Goes with the first chunk.
    info: Option<FileInfo>,
    /// A guess at the next chunk's size, so that a small file takes a small buffer.
    expected: usize,
}

impl Download {
    pub fn open(caller: &Caller, request: &ReadFileRequest) -> Result<Self> {
        let path = caller.resolve(&request.path)?;
        let metadata = info::found(fs::metadata(&path), &path)?;
        info::require_file(&metadata, &path)?;
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let mut file = File::options().read(true).custom_flags(flags).open(&path).at(&path)?;
        let mut length = request.length.unwrap_or(u64::MAX);
        if request.offset > 0 {
            match file.seek(SeekFrom::Start(request.offset)) {
                // Past the largest size that a file can have.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => length = 0,
                result => drop(result.at(&path)?),
            }
        }
        let info = Some(info::describe(&path, &caller.accounts)?);
        let expected = metadata.len().saturating_add(1).min(CHUNK_BYTES as u64) as usize;
        Ok(Self { path, file, left: length, info, expected })
    }

    fn read_more(&mut self, data: &mut Vec<u8>) -> io::Result<usize> {
        if data.len() == data.capacity() || data.capacity() < PAGE_BYTES {
            data.reserve(PAGE_BYTES);
        }
        let most = self.left.min((CHUNK_BYTES - data.len()) as u64) as usize;
        let room = data.spare_capacity_mut();
        // SAFETY: the descriptor is open, and the kernel writes within `room`.
        let count = unsafe {
            libc::read(self.file.as_raw_fd(), room.as_mut_ptr().cast(), most.min(room.len()))
        };
        let count = Errno::result(count)? as usize;
        // SAFETY: the kernel has filled these bytes.
        unsafe { data.set_len(data.len() + count) };
        self.left -= count as u64;
        Ok(count)
    }
}

impl Batches for Download {
    type Batch = FileChunk;

    fn next_batch(&mut self) -> Result<(FileChunk, bool)> {
        let mut data = Vec::with_capacity(self.expected);
        // `read_to_end` would start small, and take six system calls for a chunk.
        while data.len() < CHUNK_BYTES && self.read_more(&mut data).at(&self.path)? > 0 {}
        self.expected = CHUNK_BYTES;
        let more = data.len() == CHUNK_BYTES;
        Ok((FileChunk { data: data.into(), info: self.info.take() }, more))
    }
}
