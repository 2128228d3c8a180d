//! overlaybd's sealed layer: header, data, index, trailer.
//!
//! The format has no checksums, so Coppice keeps its own, and says where in the user tag.

use std::{fs::File, io, os::unix::fs::FileExt};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    BLOCK_BYTES, Error, Source,
    checked::Table,
    error::ensure,
    extent::{self, Extent, Place},
};

pub(crate) const SECTOR_BYTES: u64 = 512;
/// The space that the header takes, and the trailer too.
pub(crate) const HEADER_BYTES: u64 = 4096;

const MAGIC: &[u8; 24] =
    b"LSMT\0\x01\x02\0\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
const LSMT_VERSION: u8 = 1;
const TAG_PREFIX: &str = "coppice/";
const COPPICE_VERSION: &str = "1";
const TABLE_KEY: &str = "blocks=";

// Offsets in the header.
const STRUCT_SIZE: usize = 24;
const FLAGS: usize = 28;
const INDEX_OFFSET: usize = 32;
const INDEX_ENTRIES: usize = 40;
const VIRTUAL_SIZE: usize = 48;
const VERSION: usize = 132;
const USER_TAG: usize = 134;
const STRUCT_END: usize = 390;

const IS_HEADER: u8 = 1;
const SEALED_DATA_FILE: u8 = 0b110;
const INFO_VALID: u8 = 1 << 5;

const ENTRY_BYTES: usize = 16;
/// As an entry's offset, marks padding.
const OFFSET_MASK: u64 = (1 << 50) - 1;
const ZEROED: u64 = 1 << 55;
/// The most whole blocks that an entry's 14 bits of sectors can hold.
const MAX_ENTRY_BYTES: u64 = 16376 * SECTOR_BYTES;
const MAX_INDEX_BYTES: u64 = 256 << 20;

type Header = [u8; HEADER_BYTES as usize];

struct Trailer {
    index_offset: u64,
    index_entries: u64,
    size: u64,
    /// Layers from overlaybd's own tools have none.
    sums: Option<Sums>,
}

struct Sums {
    index: u64,
    table: Option<Table>,
}

/// Makes a layer of `file`, whose data lies between the header's space and `data_end`.
pub(crate) fn finish(file: &File, data_end: u64, size: u64, index: &[Extent]) -> io::Result<Table> {
    let entries = encode_index(index);
    let salt = xxh3_64_with_seed(&entries, size);
    let table = Table { offset: data_end.next_multiple_of(BLOCK_BYTES), salt };
    let tag = format!("{TAG_PREFIX}{COPPICE_VERSION} {salt:016x} {TABLE_KEY}{:x}", table.offset);
    // This pads the last block, and cuts off what a write that failed left further on.
    file.set_len(table.offset)?;
    let mut tail = table.compute(file)?;
    tail.resize(tail.len().next_multiple_of(SECTOR_BYTES as usize), 0);
    let index_offset = table.offset + tail.len() as u64;

    let mut header: Header = [0; _];
    let mut put = |at: usize, bytes: &[u8]| header[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, MAGIC);
    put(STRUCT_SIZE, &(STRUCT_END as u32).to_le_bytes());
    put(FLAGS, &[SEALED_DATA_FILE | INFO_VALID]);
    put(INDEX_OFFSET, &index_offset.to_le_bytes());
    put(INDEX_ENTRIES, &((entries.len() / ENTRY_BYTES) as u64).to_le_bytes());
    put(VIRTUAL_SIZE, &size.to_le_bytes());
    put(VERSION, &[LSMT_VERSION, 1]);
    put(USER_TAG, tag.as_bytes());

    tail.extend(entries);
    tail.extend(header);
    header[FLAGS] |= IS_HEADER;
    file.write_all_at(&tail, table.offset)?;
    file.write_all_at(&header, 0)?;
    Ok(table)
}

/// Returns the layer's size, index and checksums, having checked everything but the data.
pub(crate) fn load(source: &dyn Source) -> Result<(u64, Vec<Extent>, Option<Table>), Error> {
    let trailer = read_trailer(source)?;
    let mut entries = vec![0; trailer.index_entries as usize * ENTRY_BYTES];
    source.read(trailer.index_offset, &mut entries)?;
    let sum = xxh3_64_with_seed(&entries, trailer.size);
    ensure(trailer.sums.as_ref().is_none_or(|sums| sums.index == sum), "wrong index checksum")?;
    let index = decode_index(&entries, &trailer)?;
    Ok((trailer.size, index, trailer.sums.and_then(|sums| sums.table)))
}

fn read_trailer(source: &dyn Source) -> Result<Trailer, Error> {
    let length = source.size()?;
    ensure(length >= 2 * HEADER_BYTES, "too short for a header and a trailer")?;
    let index_limit = length - HEADER_BYTES;
    let (mut header, mut trailer): (Header, Header) = ([0; _], [0; _]);
    source.read(0, &mut header)?;
    source.read(index_limit, &mut trailer)?;

    ensure(header.starts_with(MAGIC) && header[FLAGS] & IS_HEADER != 0, "no header")?;
    let flags = trailer[FLAGS] & (IS_HEADER | SEALED_DATA_FILE);
    ensure(trailer.starts_with(MAGIC) && flags == SEALED_DATA_FILE, "no trailer")?;
    // Otherwise damage to one tag would pass for a layer without checksums.
    if coppice_tag(&header).or(coppice_tag(&trailer)).is_some() {
        let same = header[INDEX_OFFSET..STRUCT_END] == trailer[INDEX_OFFSET..STRUCT_END];
        ensure(same, "header and trailer differ")?;
    }
    if trailer[VERSION] > LSMT_VERSION {
        return Err(Error::Unsupported(format!("LSMT version {}", trailer[VERSION])));
    }

    let (index_offset, index_entries) =
        (word(&trailer, INDEX_OFFSET), word(&trailer, INDEX_ENTRIES));
    let index_bytes = index_entries.saturating_mul(ENTRY_BYTES as u64);
    let fits =
        index_offset >= HEADER_BYTES && index_offset.saturating_add(index_bytes) <= index_limit;
    ensure(fits && index_bytes <= MAX_INDEX_BYTES, "the index does not fit")?;
    let size = word(&trailer, VIRTUAL_SIZE);
    ensure(size <= OFFSET_MASK * SECTOR_BYTES, "impossible size")?;
    let sums = coppice_tag(&trailer).map(parse_tag).transpose()?;
    Ok(Trailer { index_offset, index_entries, size, sums })
}

fn coppice_tag(header: &Header) -> Option<&[u8]> {
    header[USER_TAG..STRUCT_END].strip_prefix(TAG_PREFIX.as_bytes())
}

fn parse_tag(tag: &[u8]) -> Result<Sums, Error> {
    let tag = String::from_utf8_lossy(tag);
    let mut words = tag.split([' ', '\0']);
    let version = words.next().unwrap_or_default();
    if version != COPPICE_VERSION {
        return Err(Error::Unsupported(format!("Coppice format version {version:?}")));
    }
    let number =
        |word: &str| u64::from_str_radix(word, 16).map_err(|_| Error::Damaged("a bad tag"));
    let index = number(words.next().unwrap_or_default())?;
    let offset = words.find_map(|word| word.strip_prefix(TABLE_KEY)).map(number).transpose()?;
    ensure(offset.is_none_or(|offset| offset <= OFFSET_MASK), "a bad tag")?;
    Ok(Sums { index, table: offset.map(|offset| Table { offset, salt: index }) })
}

fn encode_index(index: &[Extent]) -> Vec<u8> {
    let mut entries = Vec::with_capacity(index.len() * ENTRY_BYTES);
    for extent in index {
        for start in (extent.start..extent.end).step_by(MAX_ENTRY_BYTES as usize) {
            let piece = extent.clip(&(start..start + MAX_ENTRY_BYTES));
            let range = (start / SECTOR_BYTES) | (piece.len() / SECTOR_BYTES) << 50;
            let place = match piece.place {
                Place::At(offset) => offset / SECTOR_BYTES,
                // overlaybd wants even these to point into the data section.
                Place::Zeros => ZEROED | (HEADER_BYTES / SECTOR_BYTES),
            };
            entries.extend_from_slice(&range.to_le_bytes());
            entries.extend_from_slice(&place.to_le_bytes());
        }
    }
    entries
}

fn decode_index(entries: &[u8], trailer: &Trailer) -> Result<Vec<Extent>, Error> {
    let mut index: Vec<Extent> = Vec::with_capacity(entries.len() / ENTRY_BYTES);
    for entry in entries.as_chunks::<ENTRY_BYTES>().0 {
        let (range, place) = (word(entry, 0), word(entry, 8));
        let length = (range >> 50) * SECTOR_BYTES;
        if range & OFFSET_MASK == OFFSET_MASK || length == 0 {
            continue;
        }
        let start = (range & OFFSET_MASK) * SECTOR_BYTES;
        let end = start + length;
        ensure(index.last().is_none_or(|last| last.end <= start), "the index is out of order")?;
        ensure(end <= trailer.size.next_multiple_of(SECTOR_BYTES), "an extent is past the end")?;
        let place = if place & ZEROED == 0 {
            let offset = (place & (ZEROED - 1)) * SECTOR_BYTES;
            let inside =
                offset >= HEADER_BYTES && offset.saturating_add(length) <= trailer.index_offset;
            ensure(inside, "an extent points outside the data")?;
            Place::At(offset)
        } else {
            Place::Zeros
        };
        extent::append(&mut index, Extent { start, end, place });
    }
    Ok(index)
}

pub(crate) fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("fields lie inside their structures"))
}
