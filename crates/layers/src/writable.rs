//! The layer that takes a disk's writes, in whole blocks.
//!
//! A block gets space when it is first written and is overwritten in place, and discarded space is
//! used again. So the file never outgrows the disk, whatever the guest does.

use std::{
    collections::BTreeMap, fs::File, io, ops::Range, os::unix::fs::FileExt, path::Path, sync::Arc,
};

use tempfile::{NamedTempFile, TempPath};

use crate::{
    BLOCK_BYTES, Layer, Source, Stack,
    extent::{self, Extent, Place},
    lsmt::HEADER_BYTES,
};

/// A file laid out like a packed layer, still without header, index and trailer.
pub(crate) struct Log {
    pub file: Arc<File>,
    pub path: TempPath,
    pub end: u64,
}

#[derive(Default)]
pub(crate) struct Writable {
    /// By each extent's end.
    index: BTreeMap<u64, Extent>,
    /// Made by the first write.
    log: Option<Log>,
    free: Vec<Range<u64>>,
}

impl Writable {
    /// Fills what it holds, and returns the gaps.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<Vec<Range<u64>>> {
        let mut gaps = Vec::new();
        let source: &dyn Source = match &self.log {
            Some(log) => &*log.file,
            None => &Vec::new(),
        };
        let extents = self.within(extent::span(offset, buffer));
        extent::scatter(extents, offset, buffer, |offset, extent, piece| match extent {
            Some(extent) => extent.read(source, None, piece),
            None => {
                gaps.push(extent::span(offset, piece));
                Ok(())
            }
        })?;
        Ok(gaps)
    }

    pub fn write(&mut self, directory: &Path, mut offset: u64, mut data: &[u8]) -> io::Result<()> {
        if self.log.is_none() {
            let (file, path) = NamedTempFile::new_in(directory)?.into_parts();
            self.log = Some(Log { file: Arc::new(file), path, end: HEADER_BYTES });
        }
        while !data.is_empty() {
            let range = extent::span(offset, data);
            let next = self.within(range.clone()).find(|extent| extent.place != Place::Zeros);
            let written = match next {
                Some(Extent { start, end, place: Place::At(at) }) if start == offset => {
                    let log = self.log.as_ref().expect("it was made above");
                    log.file.write_all_at(&data[..(end - start) as usize], at)?;
                    end - start
                }
                _ => {
                    let end = next.map_or(range.end, |next| next.start);
                    self.write_new(offset, &data[..(end - offset) as usize])?
                }
            };
            offset += written;
            data = &data[written as usize..];
        }
        Ok(())
    }

    /// Gives space to as much of `data` as fits in one piece, and returns how much that is.
    fn write_new(&mut self, start: u64, data: &[u8]) -> io::Result<u64> {
        let log = self.log.as_mut().expect("the caller made it");
        let space = self.free.last().cloned().unwrap_or(log.end..u64::MAX);
        let length = (space.end - space.start).min(data.len() as u64);
        log.file.write_all_at(&data[..length as usize], space.start)?;

        let rest = space.start + length..space.end;
        match self.free.pop() {
            None => log.end = rest.start,
            Some(_) if rest.is_empty() => {}
            Some(_) => self.free.push(rest),
        }
        self.forget(start..start + length);
        self.insert(Extent { start, end: start + length, place: Place::At(space.start) });
        Ok(length)
    }

    pub fn zero(&mut self, below: &Stack, range: Range<u64>) {
        self.forget(range.clone());
        // Only what lies below needs hiding. Runs are widened to blocks, as a lower layer from
        // elsewhere may hold single sectors.
        for held in below.held(range) {
            let start = held.start - held.start % BLOCK_BYTES;
            let end = held.end.next_multiple_of(BLOCK_BYTES);
            self.forget(start..end);
            self.insert(Extent { start, end, place: Place::Zeros });
        }
    }

    /// `None` if nothing has changed.
    pub fn seal(self, size: u64) -> Option<Layer> {
        let source: Arc<dyn Source> = match &self.log {
            Some(log) => log.file.clone(),
            None => Arc::new(Vec::new()),
        };
        let index = Vec::from_iter(self.index.into_values());
        (!index.is_empty()).then(|| Layer::new(size, source, index, self.log))
    }

    fn within(&self, range: Range<u64>) -> impl Iterator<Item = Extent> {
        let after = self.index.range(range.start + 1..).map(|(_, extent)| extent);
        after
            .take_while(move |extent| extent.start < range.end)
            .map(move |extent| extent.clip(&range))
    }

    /// Takes `range` out of the index, and frees its space.
    fn forget(&mut self, range: Range<u64>) {
        while let Some((_, &extent)) = self.index.range(range.start + 1..).next()
            && extent.start < range.end
        {
            self.index.remove(&extent.end);
            if extent.start < range.start {
                self.index.insert(range.start, extent.clip(&(0..range.start)));
            }
            if range.end < extent.end {
                self.index.insert(extent.end, extent.clip(&(range.end..u64::MAX)));
            }
            let removed = extent.clip(&range);
            if let Place::At(at) = removed.place {
                self.free.push(at..at + removed.len());
            }
        }
    }

    /// The index must hold nothing in the extent's range.
    fn insert(&mut self, mut extent: Extent) {
        if let Some(&before) = self.index.get(&extent.start)
            && before.is_continued_by(&extent)
        {
            self.index.remove(&before.end);
            extent = Extent { end: extent.end, ..before };
        }
        self.index.insert(extent.end, extent);
    }
}
