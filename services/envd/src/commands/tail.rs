//! The last bytes of a capped stream, which can be read only once the command has ended.

use std::collections::VecDeque;

use coppice_proto::v1::OutputCap;

pub struct Tail {
    /// Where the head ends.
    pub from: u64,
    limit: usize,
    pub bytes: VecDeque<u8>,
    /// How many bytes came after the head, kept or not.
    pub written: u64,
    pub closed: bool,
}

impl Tail {
    pub fn new(cap: OutputCap) -> Self {
        let (from, limit) = (cap.head_bytes.into(), cap.tail_bytes as usize);
        Self { from, limit, bytes: VecDeque::new(), written: 0, closed: false }
    }

    pub fn append(&mut self, data: &[u8]) {
        self.written += data.len() as u64;
        let data = &data[data.len().saturating_sub(self.limit)..];
        self.bytes.drain(..(self.bytes.len() + data.len()).saturating_sub(self.limit));
        extend(&mut self.bytes, data, self.limit);
    }
}

/// Grows by doubling, but not past `limit` unless it must.
pub fn extend(bytes: &mut VecDeque<u8>, data: &[u8], limit: usize) {
    let needed = bytes.len() + data.len();
    if needed > bytes.capacity() {
        bytes.reserve_exact(needed.next_power_of_two().min(limit).max(needed) - bytes.len());
    }
    bytes.extend(data);
}

/// Drops the oldest bytes, and frees their memory once that is worth a copy.
pub fn shorten(bytes: &mut VecDeque<u8>, count: usize) {
    bytes.drain(..count);
    if count > 0 && bytes.len() < bytes.capacity() / 2 {
        bytes.shrink_to_fit();
    }
}
