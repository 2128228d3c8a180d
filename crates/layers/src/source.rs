use std::{fs::File, io, os::unix::fs::FileExt};

/// Where a layer's bytes are. They never change.
pub trait Source: Send + Sync {
    fn size(&self) -> io::Result<u64>;

    /// Fills all of `buffer`, or fails.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Reads bytes that failed their checksum again, past any cache.
    fn read_afresh(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read(offset, buffer)
    }
}

pub(crate) type Read = fn(&dyn Source, u64, &mut [u8]) -> io::Result<()>;

/// How to read what has a checksum, in order, until it matches.
pub(crate) const ATTEMPTS: [Read; 2] = [
    |source, at, buffer| source.read(at, buffer),
    |source, at, buffer| source.read_afresh(at, buffer),
];

impl Source for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let bytes = self.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }
}
