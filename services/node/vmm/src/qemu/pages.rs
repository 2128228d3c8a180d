//! Finds the pages that a QEMU guest has changed, from outside the process.
//!
//! Guest memory is a private mapping, so every page written since the start, by a processor or by a
//! device, is anonymous. That set only grows. A hash of each tells which changed since last time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use xxhash_rust::xxh3::xxh3_128;

use crate::PAGE_BYTES;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
/// How many pages are examined at a time. A guest's size is a multiple of this.
const BATCH_PAGES: usize = 256;

/// By page number. A page that is absent has the content that it started with.
pub type Hashes = BTreeMap<u64, u128>;

pub struct GuestMemory {
    pagemap: File,
    memory: File,
    first_page: u64,
    bytes: u64,
    starts_zeroed: bool,
}

impl GuestMemory {
    pub fn open(pid: u32, address: u64, bytes: u64, starts_zeroed: bool) -> io::Result<Self> {
        Ok(Self {
            pagemap: File::open(format!("/proc/{pid}/pagemap"))?,
            memory: File::open(format!("/proc/{pid}/mem"))?,
            first_page: address / PAGE_BYTES as u64,
            bytes,
            starts_zeroed,
        })
    }

    pub fn write_all(&self, file: &File) -> io::Result<()> {
        let mut buffer = vec![0; BATCH_PAGES * PAGE_BYTES];
        for offset in (0..self.bytes).step_by(buffer.len()) {
            self.memory.read_exact_at(&mut buffer, self.first_page * PAGE_BYTES as u64 + offset)?;
            file.write_all_at(&buffer, offset)?;
        }
        file.sync_all()
    }

    /// Writes the pages that differ from `known` to `diff`, and returns their hashes.
    pub fn write_changes(&self, known: &Hashes, diff: &File) -> io::Result<Hashes> {
        let offset = |page: u64| page * PAGE_BYTES as u64;
        let initial = self.starts_zeroed.then(|| xxh3_128(&[0; PAGE_BYTES]));
        let mut changes = Hashes::new();
        let mut entries = [[0; 8]; BATCH_PAGES];
        let mut buffer = vec![0; BATCH_PAGES * PAGE_BYTES];
        diff.set_len(self.bytes)?;
        for batch in (0..self.bytes / PAGE_BYTES as u64).step_by(BATCH_PAGES) {
            self.pagemap
                .read_exact_at(entries.as_flattened_mut(), (self.first_page + batch) * 8)?;
            for (start, count) in runs(&entries.map(is_anonymous)) {
                let first = batch + start as u64;
                let content = &mut buffer[..count * PAGE_BYTES];
                self.memory.read_exact_at(content, offset(self.first_page + first))?;
                let mut changed = [false; BATCH_PAGES];
                for (index, bytes) in content.chunks(PAGE_BYTES).enumerate() {
                    let (page, hash) = (first + index as u64, xxh3_128(bytes));
                    if known.get(&page).copied().or(initial) != Some(hash) {
                        changed[index] = true;
                        changes.insert(page, hash);
                    }
                }
                for (start, count) in runs(&changed[..count]) {
                    let bytes = &content[start * PAGE_BYTES..][..count * PAGE_BYTES];
                    diff.write_all_at(bytes, offset(first + start as u64))?;
                }
            }
        }
        Ok(changes)
    }
}

fn is_anonymous(entry: [u8; 8]) -> bool {
    let entry = u64::from_ne_bytes(entry);
    entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0
}

/// The start and length of each run of set flags.
fn runs(flags: &[bool]) -> impl Iterator<Item = (usize, usize)> {
    let mut end = 0;
    flags.chunk_by(|a, b| a == b).filter_map(move |run| {
        end += run.len();
        run[0].then_some((end - run.len(), run.len()))
    })
}
