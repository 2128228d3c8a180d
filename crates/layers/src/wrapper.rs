//! What overlaybd puts around a layer: compression, and in a registry a tar of that one file.

use std::{io, sync::Arc};

use crate::{Error, Source, error::ensure, zfile};

/// Room for a tar header and the extended headers before it.
const HEAD_BYTES: u64 = 4096;
const TAR_MAGIC_AT: usize = 257;

pub(crate) fn unwrap(mut source: Arc<dyn Source>) -> Result<Arc<dyn Source>, Error> {
    let mut start = head(&*source)?;
    if start.get(TAR_MAGIC_AT..).is_some_and(|magic| magic.starts_with(b"ustar"))
        && !start.starts_with(b"LSMT\0")
    {
        source = Arc::new(first_member(source, &start)?);
        start = head(&*source)?;
    }
    if start.starts_with(zfile::MAGIC) {
        source = Arc::new(zfile::ZFile::open(source)?);
    }
    Ok(source)
}

fn head(source: &dyn Source) -> io::Result<Vec<u8>> {
    let mut head = vec![0; source.size()?.min(HEAD_BYTES) as usize];
    source.read(0, &mut head)?;
    Ok(head)
}

fn first_member(archive: Arc<dyn Source>, head: &[u8]) -> Result<Member, Error> {
    let mut tar = tar::Archive::new(head);
    let first = tar.entries()?.next().and_then(Result::ok);
    let first = first.ok_or(Error::Damaged("a bad tar header"))?;
    let (start, size) = (first.raw_file_position(), first.size());
    ensure(start.saturating_add(size) <= archive.size()?, "its tar is cut short")?;
    Ok(Member { archive, start, size })
}

struct Member {
    archive: Arc<dyn Source>,
    start: u64,
    size: u64,
}

impl Source for Member {
    fn size(&self) -> io::Result<u64> {
        Ok(self.size)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.archive.read(self.start + offset, buffer)
    }

    fn read_afresh(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.archive.read_afresh(self.start + offset, buffer)
    }
}
