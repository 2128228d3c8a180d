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

const UNIT_BYTES: u64 = 128 << 10;
const MAX_UNITS: usize = 1024;
/// About what a restore and one command touch. They are read into the page cache ahead of the guest.
const FIRST_UNITS: usize = 192;
const PREFETCHES: usize = 8;
/// Ends a device layer: the state, the units, their count, and this.
const MARK: &[u8] = b"coppice-working-set/1";
pub const MAX_ADDED_BYTES: u64 = (4 * MAX_UNITS + 4 + MARK.len()) as u64;

/// Units in the order of their first reads.
#[derive(Default)]
pub struct WorkingSet(Mutex<(Vec<u32>, HashSet<u32>)>);

impl WorkingSet {
    pub fn record(&self, offset: u64, length: usize) {
        let (order, seen) = &mut *self.0.lock();
        for unit in offset / UNIT_BYTES..(offset + length as u64).div_ceil(UNIT_BYTES) {
            if order.len() < MAX_UNITS && seen.insert(unit as u32) {
                order.push(unit as u32);
            }
        }
    }

    pub fn units(&self) -> Vec<u32> {
        self.0.lock().0.clone()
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
    let runs = units[..units.len().min(FIRST_UNITS)]
        .chunk_by(|unit, next| unit.checked_add(1) == Some(*next));
    let span = |run: &[u32]| Span {
        offset: u64::from(run[0]) * UNIT_BYTES,
        bytes: run.len() as u64 * UNIT_BYTES,
    };
    runs.map(span).collect()
}

/// Brings `units` into the cache. It stops at an error, which the guest's own read will meet too.
pub async fn prefetch(memory: Arc<Stack>, units: Vec<u32>) {
    let reads = stream::iter(units).map(|unit| {
        let memory = memory.clone();
        blocking(move || {
            memory.read(u64::from(unit) * UNIT_BYTES, &mut vec![0; UNIT_BYTES as usize])
        })
    });
    let _ = reads.buffer_unordered(PREFETCHES).try_collect::<()>().await;
}
