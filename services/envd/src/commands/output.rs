//! A command's kept output and its readers' places in it. Plain data, without I/O.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use coppice_proto::v1::{Output, OutputCap};

use super::tail::{Tail, extend, shorten};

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

/// The latest bytes of stdout or stderr. Under a cap it stops at the end of the head.
pub struct Ring {
    bytes: VecDeque<u8>,
    /// The offset of the first kept byte.
    start: u64,
    tail: Option<Tail>,
    cursors: Vec<Cursor>,
    furthest_read: u64,
    budget: Arc<Budget>,
}

impl Ring {
    pub fn new(budget: Arc<Budget>, cap: Option<OutputCap>) -> Self {
        let (bytes, tail) = (VecDeque::new(), cap.map(Tail::new));
        Self { bytes, start: 0, tail, cursors: Vec::new(), furthest_read: 0, budget }
    }

    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    /// All that the command wrote, kept or not.
    pub fn written(&self) -> u64 {
        self.end() + self.tail.as_ref().map_or(0, |tail| tail.written)
    }

    /// Nothing more will come, so the tail can be read. Returns `written`.
    pub fn close(&mut self) -> u64 {
        self.tail.iter_mut().for_each(|tail| tail.closed = true);
        self.written()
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
        holding
            .map(|cursor| cursor.offset.clamp(self.start, self.end()))
            .min()
            .unwrap_or(self.end())
    }

    /// How much the command may add before it must wait for a reader.
    pub fn room(&self) -> usize {
        if self.tail.as_ref().is_some_and(|tail| tail.from == self.end()) {
            return KEPT_BYTES;
        }
        let window = if self.budget.is_spent() { LEAN_BYTES } else { KEPT_BYTES };
        window.saturating_sub((self.end() - self.held_from()) as usize)
    }

    /// Stops waiting for the hindmost readers, until they read again.
    pub fn overtake(&mut self) {
        let hindmost = self.held_from();
        self.cursors.iter_mut().for_each(|cursor| cursor.holds &= cursor.offset > hindmost);
    }

    /// Takes all of `data`, also beyond `room`: an exited command's last bytes wait for nobody.
    pub fn append(&mut self, mut data: &[u8]) {
        let end = self.end();
        if let Some(tail) = &mut self.tail {
            let (head, rest) = data.split_at(data.len().min((tail.from - end) as usize));
            let before = tail.bytes.len();
            tail.append(rest);
            self.budget.used.fetch_add(tail.bytes.len() - before, Relaxed);
            data = head;
        }
        self.shed_front((self.bytes.len() + data.len()).saturating_sub(KEPT_BYTES));
        extend(&mut self.bytes, data, KEPT_BYTES);
        self.budget.used.fetch_add(data.len(), Relaxed);
    }

    /// Drops up to `wanted` of the oldest bytes, but none that a reader holds or is yet to be sent.
    pub fn shed(&mut self, wanted: usize) {
        let left = wanted - self.shed_front(wanted);
        let awaited = self.cursors.iter().any(|it| it.holds && it.offset < self.written());
        if !awaited && self.tail.as_ref().is_some_and(|tail| tail.closed) {
            self.shed_tail(left);
        }
    }

    /// The last resort, since a tail cannot hold its command back.
    pub fn shed_tail(&mut self, wanted: usize) {
        let Some(tail) = &mut self.tail else { return };
        let count = wanted.min(tail.bytes.len());
        shorten(&mut tail.bytes, count);
        self.budget.used.fetch_sub(count, Relaxed);
    }

    fn shed_front(&mut self, wanted: usize) -> usize {
        let count = wanted.min((self.held_from() - self.start) as usize);
        shorten(&mut self.bytes, count);
        self.start += count as u64;
        self.budget.used.fetch_sub(count, Relaxed);
        count
    }

    pub fn read(&mut self, reader: ReaderId) -> Option<Output> {
        let (end, written) = (self.end(), self.written());
        let cursor = self.cursors.iter_mut().find(|cursor| cursor.reader == reader)?;
        let (bytes, start) = match &self.tail {
            _ if cursor.offset < end => (&self.bytes, self.start),
            Some(tail) if tail.closed && cursor.offset < written => {
                (&tail.bytes, written - tail.bytes.len() as u64)
            }
            _ => return None,
        };
        let offset = cursor.offset.max(start);
        let at = (offset - start) as usize;
        let (front, back) = bytes.as_slices();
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
        let tail = self.tail.as_ref().map_or(0, |tail| tail.bytes.len());
        self.budget.used.fetch_sub(self.bytes.len() + tail, Relaxed);
    }
}

#[cfg(test)]
mod tests;
