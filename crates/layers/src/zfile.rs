//! overlaybd's compression: header, blocks compressed one by one, their sizes, trailer.

use std::{io, sync::Arc};

use crate::{
    Error, Source,
    error::ensure,
    lsmt::word,
    source::{ATTEMPTS, Read},
};

pub(crate) const MAGIC: &[u8] = b"ZFile\0\x01\0tuji.yyf@Alibaba";
const HEADER_BYTES: u64 = 512;

// Offsets in the trailer.
const FLAGS: usize = 32;
const INDEX_OFFSET: usize = 40;
const BLOCKS: usize = 48;
const ORIGINAL_SIZE: usize = 56;
const INDEX_CRC: usize = 64;
const BLOCK_SIZE: usize = 72;
const ALGORITHM: usize = 76;
const USES_DICTIONARY: usize = 78;
const HAS_CRCS: usize = 88;

const HAS_DIGESTS: u8 = 1 << 4;
const BLOCK_CRC_SEED: u32 = 100_007;
const MAX_BLOCK_BYTES: u64 = 1 << 20;
/// 64 GiB in blocks of the usual size.
const MAX_BLOCKS: u64 = 1 << 24;

pub(crate) struct ZFile {
    source: Arc<dyn Source>,
    size: u64,
    block_bytes: u64,
    decompress: fn(&[u8], &mut [u8]) -> Option<usize>,
    has_crcs: bool,
    /// Where each block starts, and where the last one ends.
    offsets: Vec<u64>,
}

impl ZFile {
    pub fn open(source: Arc<dyn Source>) -> Result<Self, Error> {
        let mut trailer = [0; HEADER_BYTES as usize];
        let index_limit = source.size()?.saturating_sub(HEADER_BYTES);
        ensure(index_limit >= HEADER_BYTES, "too short for a ZFile")?;
        source.read(index_limit, &mut trailer)?;
        ensure(trailer.starts_with(MAGIC), "no ZFile trailer")?;
        let decompress: fn(&[u8], &mut [u8]) -> _ = match trailer[ALGORITHM] {
            _ if trailer[USES_DICTIONARY] != 0 => {
                return Err(Error::Unsupported("a compression dictionary".into()));
            }
            1 => |from, to| lz4_flex::block::decompress_into(from, to).ok(),
            2 => |from, to| zstd::bulk::decompress_to_buffer(from, to).ok(),
            other => return Err(Error::Unsupported(format!("compression algorithm {other}"))),
        };

        let (index_offset, blocks) = (word(&trailer, INDEX_OFFSET), word(&trailer, BLOCKS));
        let size = word(&trailer, ORIGINAL_SIZE);
        let block_bytes = u64::from(word(&trailer, BLOCK_SIZE) as u32);
        let possible = (1..=MAX_BLOCK_BYTES).contains(&block_bytes) && blocks <= MAX_BLOCKS;
        ensure(possible && size.div_ceil(block_bytes) == blocks, "impossible ZFile sizes")?;
        ensure(
            index_offset.saturating_add(4 * blocks) <= index_limit,
            "no room for ZFile's index",
        )?;
        let mut index = vec![0; 4 * blocks as usize];
        source.read(index_offset, &mut index)?;
        let intact = crc(0, &index) == word(&trailer, INDEX_CRC) as u32;
        ensure(intact || trailer[FLAGS] & HAS_DIGESTS == 0, "wrong ZFile index checksum")?;

        let (mut offsets, mut end) = (Vec::with_capacity(blocks as usize + 1), HEADER_BYTES);
        offsets.push(end);
        for &length in index.as_chunks().0 {
            let length = u64::from(u32::from_le_bytes(length));
            end += length;
            ensure(length <= 2 * block_bytes + 64 && end <= index_offset, "a bad ZFile index")?;
            offsets.push(end);
        }
        Ok(Self {
            source,
            size,
            block_bytes,
            decompress,
            has_crcs: trailer[HAS_CRCS] != 0,
            offsets,
        })
    }

    fn read_with(&self, attempts: &[Read], offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let end = offset.checked_add(buffer.len() as u64).filter(|&end| end <= self.size);
        let end = end.ok_or(io::ErrorKind::UnexpectedEof)?;
        let first = offset / self.block_bytes;
        let offsets = &self.offsets[first as usize..=end.div_ceil(self.block_bytes) as usize];
        let start = first * self.block_bytes;
        let mut packed = vec![0; (offsets[offsets.len() - 1] - offsets[0]) as usize];
        let mut plain =
            vec![0; (end.next_multiple_of(self.block_bytes).min(self.size) - start) as usize];

        for read in attempts {
            read(&*self.source, offsets[0], &mut packed)?;
            let mut blocks = offsets.windows(2).zip(plain.chunks_mut(self.block_bytes as usize));
            let within = |at: u64| (at - offsets[0]) as usize;
            if blocks.all(|(at, to)| self.unpack(&packed[within(at[0])..within(at[1])], to)) {
                buffer.copy_from_slice(&plain[(offset - start) as usize..][..buffer.len()]);
                return Ok(());
            }
        }
        Err(Error::Damaged("a bad compressed block").into())
    }

    fn unpack(&self, mut from: &[u8], to: &mut [u8]) -> bool {
        if self.has_crcs {
            match from.split_last_chunk() {
                Some((data, &sum)) if crc(BLOCK_CRC_SEED, data) == u32::from_le_bytes(sum) => {
                    from = data
                }
                _ => return false,
            }
        }
        (self.decompress)(from, to) == Some(to.len())
    }
}

impl Source for ZFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.size)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_with(&ATTEMPTS, offset, buffer)
    }

    fn read_afresh(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_with(&ATTEMPTS[1..], offset, buffer)
    }
}

/// overlaybd's CRC-32C lacks the usual inversions.
fn crc(seed: u32, bytes: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, bytes)
}
