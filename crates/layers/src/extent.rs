//! Indexes are sorted lists of ranges that do not overlap.

use std::{io, ops::Range};

use crate::{Source, checked::Table};

/// Bytes `start..end` of a disk or of memory, and where to find them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent<P = Place> {
    pub start: u64,
    pub end: u64,
    pub place: P,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Zeros,
    /// The offset in the layer's source.
    At(u64),
}

pub(crate) trait Advance: Copy + Eq {
    /// The place of the byte that lies `bytes` further into the extent.
    fn advance(self, bytes: u64) -> Self;
}

impl Advance for Place {
    fn advance(self, bytes: u64) -> Self {
        match self {
            Self::Zeros => Self::Zeros,
            Self::At(offset) => Self::At(offset + bytes),
        }
    }
}

impl<P: Advance> Extent<P> {
    pub fn len(&self) -> u64 {
        self.end - self.start
    }

    /// The part inside `range`, which must overlap it.
    pub fn clip(&self, range: &Range<u64>) -> Self {
        let start = self.start.max(range.start);
        Self { start, end: self.end.min(range.end), place: self.place.advance(start - self.start) }
    }

    pub fn is_continued_by(&self, next: &Self) -> bool {
        self.end == next.start && self.place.advance(self.len()) == next.place
    }
}

impl Extent {
    pub fn read(
        &self,
        source: &dyn Source,
        sums: Option<Table>,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        match (self.place, sums) {
            (Place::At(offset), Some(sums)) => return sums.read(source, offset, buffer),
            (Place::At(offset), None) => return source.read(offset, buffer),
            (Place::Zeros, _) => buffer.fill(0),
        }
        Ok(())
    }
}

pub(crate) fn append<P: Advance>(index: &mut Vec<Extent<P>>, extent: Extent<P>) {
    match index.last_mut() {
        Some(last) if last.is_continued_by(&extent) => last.end = extent.end,
        _ => index.push(extent),
    }
}

/// The parts of `index` inside `range`.
pub(crate) fn within<P: Advance>(
    index: &[Extent<P>],
    range: Range<u64>,
) -> impl Iterator<Item = Extent<P>> {
    let first = index.partition_point(|extent| extent.end <= range.start);
    let inside = index[first..].iter().take_while(move |extent| extent.start < range.end);
    inside.map(move |extent| extent.clip(&range))
}

/// Cuts `buffer`, which stands for the bytes from `offset` on, along `extents`, which lie inside
/// it. `fill` gets each piece with its offset, and with no extent for a gap.
pub(crate) fn scatter<P: Advance>(
    extents: impl Iterator<Item = Extent<P>>,
    offset: u64,
    buffer: &mut [u8],
    mut fill: impl FnMut(u64, Option<Extent<P>>, &mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut done = 0;
    for extent in extents {
        let (start, end) = ((extent.start - offset) as usize, (extent.end - offset) as usize);
        if done < start {
            fill(offset + done as u64, None, &mut buffer[done..start])?;
        }
        fill(extent.start, Some(extent), &mut buffer[start..end])?;
        done = end;
    }
    if done < buffer.len() {
        fill(offset + done as u64, None, &mut buffer[done..])?;
    }
    Ok(())
}

pub(crate) fn span(offset: u64, buffer: &[u8]) -> Range<u64> {
    offset..offset.saturating_add(buffer.len() as u64)
}

/// How many bytes of `index` take up space.
pub(crate) fn data_bytes(index: &[Extent]) -> u64 {
    index.iter().filter(|extent| extent.place != Place::Zeros).map(Extent::len).sum()
}
