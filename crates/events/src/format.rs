//! A log's files: a header that names the format's version, then frames of length, CRC-32C and
//! payload. Numbers are little-endian.

use std::{io, path::Path};

const MAGIC: &[u8; 7] = b"copevts";
pub const HEADER: &[u8; 8] = b"copevts\x01";
pub const FRAME_OVERHEAD: usize = 8;
/// Well below Kafka's default limit on a record.
pub const MAX_FRAME_BYTES: usize = 256 << 10;

pub fn frame(payload: &[u8]) -> Vec<u8> {
    let length = payload.len() as u32;
    [&length.to_le_bytes(), &crc32c::crc32c(payload).to_le_bytes(), payload].concat()
}

/// The payloads up to the first frame that is cut short or damaged.
pub fn payloads(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = bytes.split_first_chunk()?;
        let (checksum, rest) = rest.split_first_chunk()?;
        let (payload, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        bytes = rest;
        // A power cut can leave zeros, which would pass as empty frames.
        (!payload.is_empty() && crc32c::crc32c(payload).to_le_bytes() == *checksum)
            .then_some(payload)
    })
}

/// What follows the header: nothing, if the header is torn.
pub fn body<'a>(contents: &'a [u8], path: &Path) -> io::Result<&'a [u8]> {
    match contents.strip_prefix(MAGIC) {
        Some([1, body @ ..]) => Ok(body),
        Some([version @ 2..=u8::MAX, ..]) => Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("{} has format {version}, and this program reads format 1", path.display()),
        )),
        _ => Ok(&[]),
    }
}
