//! Reads a file one chunk at a time. Its stated size is not trusted: `/proc` says zero.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom, Take},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use coppice_proto::{
    CHUNK_BYTES,
    v1::{FileChunk, FileInfo, ReadFileRequest},
};
use tonic::Result;

use super::{Batches, info, paths::Caller};
use crate::errors::Explain;

pub struct Download {
    path: PathBuf,
    file: Take<File>,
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
        let expected = metadata.len().min(CHUNK_BYTES as u64) as usize;
        Ok(Self { path, file: file.take(length), info, expected })
    }
}

impl Batches for Download {
    type Batch = FileChunk;

    fn next_batch(&mut self) -> Result<(FileChunk, bool)> {
        let mut data = Vec::with_capacity(self.expected);
        self.file.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut data).at(&self.path)?;
        self.expected = CHUNK_BYTES;
        let more = data.len() == CHUNK_BYTES;
        Ok((FileChunk { data: data.into(), info: self.info.take() }, more))
    }
}
