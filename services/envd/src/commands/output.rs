//! A command's kept output and its readers' places in it. Plain data, without I/O.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use coppice_proto::v1::Output;

/// How much of each stream is kept.
pub const KEPT_BYTES: usize = 4 << 20;
/// How far a command may run ahead of a reader while the budget is spent.
const LEAN_BYTES: usize = 16 << 10;
const EVENT_BYTES: usize = 64 << 10;

/// The bound on all commands' output together.
pub struct Budget {
    limit: usize,
    used: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    pub fn is_spent(&self) -> bool {
        self.used.load(Relaxed) > self.limit
    }

    /// How much to drop so that the next writes need not drop more.
    pub fn surplus(&self) -> usize {
        self.used.load(Relaxed).saturating_sub(self.limit / 8 * 7)
    }
}

pub type ReaderId = u64;

struct Cursor {
    reader: ReaderId,
    offset: u64,
    /// Whether bytes are kept, and the command held back, for this reader.
    holds: bool,
}

/// The latest bytes of stdout or stderr.
pub struct Ring {
    bytes: VecDeque<u8>,
    /// The offset of the first kept byte.
    start: u64,
    cursors: Vec<Cursor>,
    furthest_read: u64,
    budget: Arc<Budget>,
}

impl Ring {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { bytes: VecDeque::new(), start: 0, cursors: Vec::new(), furthest_read: 0, budget }
    }

    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn furthest_read(&self) -> u64 {
        self.furthest_read
    }

    pub fn attach(&mut self, reader: ReaderId, offset: u64) {
        self.cursors.push(Cursor { reader, offset, holds: true });
    }

    pub fn detach(&mut self, reader: ReaderId) {
        self.cursors.retain(|cursor| cursor.reader != reader);
    }

    /// The offset from which some reader still needs everything.
    pub fn held_from(&self) -> u64 {
        let holding = self.cursors.iter().filter(|cursor| cursor.holds);
        holding.map(|cursor| cursor.offset.max(self.start)).min().unwrap_or(self.end())
    }

    /// How much the command may add before it must wait for a reader.
    pub fn room(&self) -> usize {
        let window = if self.budget.is_spent() { LEAN_BYTES } else { KEPT_BYTES };
        window.saturating_sub((self.end() - self.held_from()) as usize)
    }

    /// Stops waiting for the hindmost readers, until they read again.
    pub fn overtake(&mut self) {
        let hindmost = self.held_from();
        self.cursors.iter_mut().for_each(|cursor| cursor.holds &= cursor.offset > hindmost);
    }

    /// Takes all of `data`, also beyond `room`: an exited command's last bytes wait for nobody.
    pub fn append(&mut self, data: &[u8]) {
        self.shed((self.bytes.len() + data.len()).saturating_sub(KEPT_BYTES));
        let needed = self.bytes.len() + data.len();
        if needed > self.bytes.capacity() {
            let capacity = needed.next_power_of_two().min(KEPT_BYTES).max(needed);
            self.bytes.reserve_exact(capacity - self.bytes.len());
        }
        self.bytes.extend(data);
        self.budget.used.fetch_add(data.len(), Relaxed);
    }

    /// Drops up to `wanted` of the oldest bytes, but none that a reader holds.
    pub fn shed(&mut self, wanted: usize) {
        let count = wanted.min((self.held_from() - self.start) as usize);
        self.bytes.drain(..count);
        self.start += count as u64;
        self.budget.used.fetch_sub(count, Relaxed);
        if count > 0 && self.bytes.len() < self.bytes.capacity() / 2 {
            self.bytes.shrink_to_fit();
        }
    }

    pub fn read(&mut self, reader: ReaderId) -> Option<Output> {
        let end = self.end();
        let cursor = self.cursors.iter_mut().find(|cursor| cursor.reader == reader)?;
        if cursor.offset == end {
            return None;
        }
        let offset = cursor.offset.max(self.start);
        let at = (offset - self.start) as usize;
        let (front, back) = self.bytes.as_slices();
        let rest = if at < front.len() { &front[at..] } else { &back[at - front.len()..] };
        let data = rest[..rest.len().min(EVENT_BYTES)].to_vec();
        let skipped = offset - cursor.offset;
        *cursor = Cursor { reader, offset: offset + data.len() as u64, holds: true };
        self.furthest_read = self.furthest_read.max(cursor.offset);
        Some(Output { offset, data: data.into(), skipped })
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes.len(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(from: u64, length: usize) -> Vec<u8> {
        (from..from + length as u64).map(|offset| (offset % 251) as u8).collect()
    }

    fn fill(ring: &mut Ring, length: usize) {
        ring.append(&pattern(ring.end(), length));
    }

    /// Checks every byte, and returns how many were read and skipped.
    fn read_all(ring: &mut Ring, reader: ReaderId) -> (usize, u64) {
        std::iter::from_fn(|| ring.read(reader)).fold((0, 0), |(read, skipped), output| {
            assert!(output.data == pattern(output.offset, output.data.len()));
            (read + output.data.len(), skipped + output.skipped)
        })
    }

    #[test]
    fn an_attached_reader_holds_the_command_back_and_loses_nothing() {
        let mut ring = Ring::new(Budget::new(usize::MAX));
        ring.attach(1, 0);
        fill(&mut ring, KEPT_BYTES);
        assert_eq!(ring.room(), 0);
        fill(&mut ring, 100);
        assert_eq!(read_all(&mut ring, 1), (KEPT_BYTES + 100, 0));
        assert_eq!(ring.room(), KEPT_BYTES);
        fill(&mut ring, 100_000);
        assert_eq!(read_all(&mut ring, 1), (100_000, 0));
    }

    #[test]
    fn only_the_hindmost_reader_is_overtaken_and_it_is_told_of_the_gap() {
        let mut ring = Ring::new(Budget::new(usize::MAX));
        ring.attach(1, 0);
        fill(&mut ring, KEPT_BYTES);
        ring.attach(2, 500);
        ring.overtake();
        assert_eq!(ring.room(), 500);
        fill(&mut ring, 500);
        assert_eq!(read_all(&mut ring, 1), (KEPT_BYTES, 500));
        assert_eq!(read_all(&mut ring, 2), (KEPT_BYTES, 0));
    }

    #[test]
    fn a_spent_budget_narrows_the_window_until_output_is_shed_or_dropped() {
        let budget = Budget::new(1000);
        let (mut old, mut new) = (Ring::new(budget.clone()), Ring::new(budget.clone()));
        fill(&mut old, 2000);
        assert_eq!(new.room(), LEAN_BYTES);
        old.shed(usize::MAX);
        old.attach(1, 0);
        assert_eq!(read_all(&mut old, 1), (0, 2000));
        fill(&mut new, 2000);
        drop(new);
        assert_eq!(old.room(), KEPT_BYTES);
    }
}
