//! The parts of memory that a restore reads first.
//!
//! A guest's kernel and agent stay where they are, so what its own restore read predicts what a
//! restore of its next snapshot will. The list therefore travels with that snapshot's device state.

use std::{collections::HashSet, sync::Arc};

use bytes::Bytes;
use coppice_layers::Stack;
use coppice_proto::internal::Span;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::blocking;

const UNIT_BYTES: u64 = 16 << 10;
const MAX_UNITS: usize = 8192;
/// About what a restore and one command touch. They are read into the page cache ahead of the guest.
const FIRST_UNITS: usize = 1792;
/// How many of those make way for what the guest read instead.
const RENEWED_UNITS: usize = FIRST_UNITS / 8;
/// The kernel cuts a longer request to read ahead down to this.
const SPAN_UNITS: usize = 8;
const PREFETCHES: usize = 8;
/// Ends a device layer: the state, the units, their count, and this.
const MARK: &[u8] = b"coppice-working-set/1";
pub const MAX_ADDED_BYTES: u64 = (4 * MAX_UNITS + 4 + MARK.len()) as u64;

pub struct WorkingSet {
    predicted: Vec<u32>,
    /// What was not read ahead, in the order of its first reads; and all that is known.
    missed: Mutex<(Vec<u32>, HashSet<u32>)>,
}

impl WorkingSet {
    pub fn new(predicted: Vec<u32>) -> Self {
        let known = predicted.iter().copied().take(FIRST_UNITS).collect();
        Self { predicted, missed: Mutex::new((Vec::new(), known)) }
    }

    pub fn record(&self, offset: u64, length: usize) {
        let (order, known) = &mut *self.missed.lock();
        for unit in offset / UNIT_BYTES..(offset + length as u64).div_ceil(UNIT_BYTES) {
            if order.len() < MAX_UNITS && known.insert(unit as u32) {
                order.push(unit as u32);
            }
        }
    }

    /// Nobody sees whether the guest uses what was read ahead. So the earliest misses push the last
    /// of that out, and whatever is still needed comes back as a miss.
    pub fn units(&self) -> Vec<u32> {
        let missed = &self.missed.lock().0;
        let (ahead, later) = self.predicted.split_at(self.predicted.len().min(FIRST_UNITS));
        let room = (FIRST_UNITS - ahead.len()).max(RENEWED_UNITS);
        let (early, late) = missed.split_at(missed.len().min(room));
        let mut units = [early, ahead, late, later].concat();
        let mut seen = HashSet::new();
        units.retain(|&unit| seen.insert(unit));
        units.truncate(MAX_UNITS);
        units
    }
}

pub fn join(device_state: &[u8], units: &[u32]) -> Vec<u8> {
    let numbers = units.iter().copied().chain([units.len() as u32]).flat_map(u32::to_le_bytes);
    [device_state, &Vec::from_iter(numbers), MARK].concat()
}

pub fn split(layer: Bytes) -> (Bytes, Vec<u32>) {
    let parts = || {
        let (rest, count) = layer.strip_suffix(MARK)?.split_last_chunk()?;
        let state_bytes = rest.len().checked_sub(4 * u32::from_le_bytes(*count) as usize)?;
        let units = rest[state_bytes..].as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit));
        Some((layer.slice(..state_bytes), units.take(MAX_UNITS).collect()))
    };
    parts().unwrap_or((layer, Vec::new()))
}

pub fn first_spans(units: &[u32]) -> Vec<Span> {
    spans(&units[..units.len().min(FIRST_UNITS)])
}

fn spans(units: &[u32]) -> Vec<Span> {
    let runs = units.chunk_by(|unit, next| unit.checked_add(1) == Some(*next));
    let span = |run: &[u32]| Span {
        offset: u64::from(run[0]) * UNIT_BYTES,
        bytes: run.len() as u64 * UNIT_BYTES,
    };
    runs.flat_map(|run| run.chunks(SPAN_UNITS)).map(span).collect()
}

/// Brings `units` into the cache. It stops at an error, which the guest's own read will meet too.
pub async fn prefetch(memory: Arc<Stack>, units: Vec<u32>) {
    let reads = stream::iter(spans(&units)).map(|Span { offset, bytes }| {
        let memory = memory.clone();
        blocking(move || memory.read(offset, &mut vec![0; bytes as usize]))
    });
    let _ = reads.buffer_unordered(PREFETCHES).try_collect::<()>().await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_workload_displaces_little_of_what_a_restore_needs() {
        let restore = Vec::from_iter(0..FIRST_UNITS as u32);
        let set = WorkingSet::new(restore.clone());
        set.record(0, 1 << 30);
        let units = set.units();
        assert_eq!(units.len(), MAX_UNITS);
        assert_eq!(units[0], FIRST_UNITS as u32);
        assert_eq!(units[RENEWED_UNITS..][..FIRST_UNITS], restore);
        assert!(first_spans(&units).iter().all(|span| span.bytes == 128 << 10));
    }
}
