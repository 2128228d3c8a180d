//! Fetched pieces of layers, in the slots of one file. The least recently used make way.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io,
    ops::RangeInclusive,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use metrics::Gauge;
use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::{Condvar, Mutex};

pub const PIECE_BYTES: u64 = 256 << 10;

/// A layer, and the number of a piece of it.
pub type Key = (u128, u64);

pub struct Blocks {
    slab: Arc<Slab>,
    state: Mutex<State>,
    fetch_ended: Condvar,
    held_bytes: Gauge,
}

#[derive(Default)]
struct State {
    /// Each with the time of its last use.
    pieces: BTreeMap<Key, (Arc<Slot>, u64)>,
    by_use: BTreeMap<u64, Key>,
    clock: u64,
    fetching: HashSet<Key>,
}

struct Slab {
    file: File,
    /// The offsets of freed slots, and of the first that was never used.
    free: Mutex<(Vec<u64>, u64)>,
}

/// Readers hold it, so it is not reused under them.
pub struct Slot {
    slab: Arc<Slab>,
    offset: u64,
}

/// The duty to fetch one piece. Others who want the piece wait until this is dropped.
pub struct Claim<'a> {
    blocks: &'a Blocks,
    key: Key,
}

impl Blocks {
    pub fn create(path: &Path, held_bytes: Gauge) -> io::Result<Self> {
        // Never the old file: a copy of the cache that was made with hard links shares it.
        let _ = fs::remove_file(path);
        let file = File::create_new(path)?;
        let slab = Arc::new(Slab { file, free: Mutex::default() });
        Ok(Self { slab, state: Mutex::default(), fetch_ended: Condvar::new(), held_bytes })
    }

    pub fn bytes(&self) -> u64 {
        let state = self.state.lock();
        (state.pieces.len() + state.fetching.len()) as u64 * PIECE_BYTES
    }

    pub fn get(&self, key: Key) -> Option<Arc<Slot>> {
        self.state.lock().touch(key)
    }

    pub fn get_or_claim(&self, key: Key) -> Result<Arc<Slot>, Claim<'_>> {
        let mut state = self.state.lock();
        loop {
            if let Some(slot) = state.touch(key) {
                return Ok(slot);
            }
            if state.fetching.insert(key) {
                return Err(Claim { blocks: self, key });
            }
            self.fetch_ended.wait(&mut state);
        }
    }

    /// Returns how many pieces it dropped.
    pub fn shrink_to(&self, bytes: u64) -> u64 {
        let mut count = 0;
        while self.bytes() > bytes {
            let Some(oldest) = self.state.lock().by_use.values().next().copied() else { break };
            count += self.remove(oldest..=oldest).len() as u64;
        }
        count
    }

    /// The space is freed when the result is dropped.
    pub fn remove(&self, keys: RangeInclusive<Key>) -> Vec<Arc<Slot>> {
        let state = &mut *self.state.lock();
        let keys = Vec::from_iter(state.pieces.range(keys).map(|(key, _)| *key));
        let removed = keys.iter().filter_map(|key| state.pieces.remove(key));
        let (slots, uses): (Vec<_>, Vec<_>) = removed.unzip();
        for used in uses {
            state.by_use.remove(&used);
        }
        self.held_bytes.set(state.held_bytes());
        slots
    }
}

impl State {
    fn held_bytes(&self) -> f64 {
        (self.pieces.len() as u64 * PIECE_BYTES) as f64
    }

    fn touch(&mut self, key: Key) -> Option<Arc<Slot>> {
        let (slot, used) = self.pieces.get_mut(&key)?;
        self.by_use.remove(used);
        self.clock += 1;
        *used = self.clock;
        self.by_use.insert(self.clock, key);
        Some(slot.clone())
    }
}

impl Claim<'_> {
    pub fn fulfil(self, data: &[u8]) -> io::Result<()> {
        let slab = self.blocks.slab.clone();
        let offset = {
            let (freed, end) = &mut *slab.free.lock();
            freed.pop().unwrap_or_else(|| std::mem::replace(end, *end + PIECE_BYTES))
        };
        let slot = Slot { slab, offset };
        slot.slab.file.write_all_at(data, offset)?;
        let mut state = self.blocks.state.lock();
        state.pieces.insert(self.key, (Arc::new(slot), 0));
        state.touch(self.key);
        self.blocks.held_bytes.set(state.held_bytes());
        Ok(())
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.blocks.state.lock().fetching.remove(&self.key);
        self.blocks.fetch_ended.notify_all();
    }
}

impl Slot {
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.slab.file.read_exact_at(buffer, self.offset + offset)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        // Where the filesystem cannot, the slot keeps its space until it is used again.
        let _ = fallocate(&self.slab.file, punch, self.offset as i64, PIECE_BYTES as i64);
        self.slab.free.lock().0.push(self.offset);
    }
}
