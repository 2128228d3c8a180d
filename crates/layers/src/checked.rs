//! A checksum for each block of a layer's data, so that any part can be fetched and checked alone.
//!
//! The table follows the data, where LSMT allows bytes that the index does not mention.

use std::io;

use xxhash_rust::xxh3::xxh3_64;

use crate::{BLOCK_BYTES, Error, Source, lsmt::HEADER_BYTES, source::ATTEMPTS};

const BLOCK: usize = BLOCK_BYTES as usize;
const SUM_BYTES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Table {
    /// Where the data ends and the table starts, at a block's edge.
    pub offset: u64,
    /// The index's checksum, which ties the table to its layer.
    pub salt: u64,
}

impl Table {
    /// Reads all the data, and returns the table's bytes.
    pub fn compute(self, source: &dyn Source) -> io::Result<Vec<u8>> {
        const STEP: usize = 256 << 10;
        let (mut sums, mut buffer) = (Vec::new(), vec![0; STEP]);
        for offset in (HEADER_BYTES..self.offset).step_by(STEP) {
            let blocks = &mut buffer[..STEP.min((self.offset - offset) as usize)];
            source.read(offset, blocks)?;
            sums.extend(self.sums(offset, blocks));
        }
        Ok(sums)
    }

    /// Never gives wrong bytes.
    pub fn read(self, source: &dyn Source, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let skipped = (offset % BLOCK_BYTES) as usize;
        if skipped != 0 || !buffer.len().is_multiple_of(BLOCK) {
            let mut blocks = vec![0; (skipped + buffer.len()).next_multiple_of(BLOCK)];
            self.read(source, offset - skipped as u64, &mut blocks)?;
            buffer.copy_from_slice(&blocks[skipped..][..buffer.len()]);
            return Ok(());
        }
        let mut expected = vec![0; buffer.len() / BLOCK * SUM_BYTES];
        let at = self.offset + (offset - HEADER_BYTES) / BLOCK_BYTES * SUM_BYTES as u64;
        for read in ATTEMPTS {
            read(source, offset, buffer)?;
            read(source, at, &mut expected)?;
            if self.sums(offset, buffer) == expected {
                return Ok(());
            }
        }
        Err(Error::Damaged("wrong block checksum").into())
    }

    fn sums(self, offset: u64, blocks: &[u8]) -> Vec<u8> {
        let mut sums = Vec::with_capacity(blocks.len() / BLOCK * SUM_BYTES);
        for (number, block) in (offset / BLOCK_BYTES..).zip(blocks.chunks(BLOCK)) {
            sums.extend_from_slice(&((xxh3_64(block) ^ self.salt ^ number) as u32).to_le_bytes());
        }
        sums
    }
}
