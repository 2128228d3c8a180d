use std::{io, mem, ops::Range, path::PathBuf, sync::Arc};

use parking_lot::RwLock;

use crate::{BLOCK_BYTES, Layer, Stack, ZERO_BLOCK, writable::Writable};

/// A stack with a writable layer on top. Unsealed writes end with it.
///
/// The stack may have to wait for a network, so it is never read under the lock.
pub struct Disk {
    size: u64,
    directory: PathBuf,
    state: RwLock<State>,
}

struct State {
    below: Arc<Stack>,
    top: Writable,
}

impl Disk {
    /// Does no I/O: the first write after each seal makes a file in `directory`.
    ///
    /// # Panics
    /// If `size` is not a whole number of blocks.
    pub fn new(below: Arc<Stack>, size: u64, directory: PathBuf) -> Self {
        assert!(size.is_multiple_of(BLOCK_BYTES), "a disk is made of whole blocks");
        Self { size, directory, state: RwLock::new(State { below, top: Writable::default() }) }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if self.range(offset, buffer.len() as u64)?.is_empty() {
            return Ok(());
        }
        let state = self.state.read();
        let (gaps, below) = (state.top.read(offset, buffer)?, state.below.clone());
        drop(state);
        gaps.into_iter().try_for_each(|gap| {
            below.read(
                gap.start,
                &mut buffer[(gap.start - offset) as usize..(gap.end - offset) as usize],
            )
        })
    }

    pub fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        let range = self.range(offset, data.len() as u64)?;
        for (piece, is_whole) in split_at_blocks(range) {
            let data = &data[(piece.start - offset) as usize..(piece.end - offset) as usize];
            if is_whole {
                self.state.write().top.write(&self.directory, piece.start, data)?;
            } else {
                self.patch(piece.start, data)?;
            }
        }
        Ok(())
    }

    /// Makes a range read as zeros and take no space. It serves for discards too.
    pub fn zero(&self, offset: u64, length: u64) -> io::Result<()> {
        let range = self.range(offset, length)?;
        for (piece, is_whole) in split_at_blocks(range) {
            if is_whole {
                let state = &mut *self.state.write();
                state.top.zero(&state.below, piece);
            } else {
                self.patch(piece.start, &ZERO_BLOCK[..(piece.end - piece.start) as usize])?;
            }
        }
        Ok(())
    }

    /// Turns the changes since the last seal into a layer, without I/O, and returns it with the
    /// stack that it now tops. `None` if nothing has changed.
    pub fn seal(&self) -> Option<(Arc<Layer>, Arc<Stack>)> {
        let mut state = self.state.write();
        let layer = Arc::new(mem::take(&mut state.top).seal(self.size)?);
        state.below = Arc::new(state.below.with(std::slice::from_ref(&layer)));
        Some((layer, state.below.clone()))
    }

    /// Replaces the stack by one that reads the same.
    pub fn rebase(&self, below: Arc<Stack>) {
        self.state.write().below = below;
    }

    /// Writes part of one block.
    fn patch(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        let (mut block, start) = (ZERO_BLOCK, offset - offset % BLOCK_BYTES);
        loop {
            let below = self.state.read().below.clone();
            below.read(start, &mut block)?;
            let mut state = self.state.write();
            if Arc::ptr_eq(&below, &state.below) {
                state.top.read(start, &mut block)?;
                block[(offset - start) as usize..][..data.len()].copy_from_slice(data);
                return state.top.write(&self.directory, start, &block);
            }
        }
    }

    fn range(&self, offset: u64, length: u64) -> io::Result<Range<u64>> {
        match offset.checked_add(length) {
            Some(end) if end <= self.size => Ok(offset..end),
            _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "past the end of the disk")),
        }
    }
}

/// The part before the first whole block, the whole blocks, and the part after them.
fn split_at_blocks(range: Range<u64>) -> impl Iterator<Item = (Range<u64>, bool)> {
    let first = range.start.next_multiple_of(BLOCK_BYTES).min(range.end);
    let last = (range.end - range.end % BLOCK_BYTES).max(first);
    let pieces = [(range.start..first, false), (first..last, true), (last..range.end, false)];
    pieces.into_iter().filter(|(piece, _)| !piece.is_empty())
}
