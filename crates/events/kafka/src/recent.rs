//! The topic's newest records in memory, for all of a gateway's watchers.

use std::{collections::VecDeque, sync::Arc};

use coppice_events::gap;
use coppice_proto::v1::Event;
use prost::Message;

use crate::topic::Offsets;

/// About 100,000 events with a few labels each.
const MAX_BYTES: usize = 16 << 20;
const ENTRY_OVERHEAD: usize = 48;

#[derive(Default)]
pub struct Recent {
    /// The next offset to read in each partition. Empty until Kafka has first answered.
    pub offsets: Offsets,
    values: VecDeque<Arc<[u8]>>,
    /// How many values have been dropped from the front.
    first: u64,
    bytes: usize,
}

impl Recent {
    pub fn end(&self) -> u64 {
        self.first + self.values.len() as u64
    }

    pub fn add(&mut self, partition: i32, offset: i64, value: &[u8]) {
        let expected = self.offsets.insert(partition, offset + 1).unwrap_or(offset);
        if offset != expected {
            // Kafka dropped records before they were read, or lost the partition and began again.
            self.push(&gap((offset - expected).try_into().unwrap_or(0)).encode_to_vec());
        }
        self.push(value);
    }

    fn push(&mut self, value: &[u8]) {
        self.bytes += ENTRY_OVERHEAD + value.len();
        self.values.push_back(value.into());
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.values.pop_front()
        {
            self.bytes -= ENTRY_OVERHEAD + oldest.len();
            self.first += 1;
        }
    }

    /// The value at `position`, which must be before the end, and moves it on.
    pub fn take(&self, position: &mut u64) -> Arc<[u8]> {
        let Some(index) = position.checked_sub(self.first) else {
            let missed = self.first - std::mem::replace(position, self.first);
            metrics::counter!("coppice_events_skipped_total").increment(missed);
            return gap(missed).encode_to_vec().into();
        };
        *position += 1;
        self.values[index as usize].clone()
    }
}

/// A record that is no event counts as a missed one.
pub fn decode(value: &[u8]) -> Event {
    Event::decode(value).ok().filter(|event| event.version != 0).unwrap_or_else(|| gap(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_in_offsets_and_a_foreign_record_are_gaps() {
        let event = Event { version: 1, ..Event::default() }.encode_to_vec();
        let mut recent = Recent::default();
        for (offset, value) in [(7, &event[..]), (11, &event), (12, b"{}"), (0, &event)] {
            recent.add(0, offset, value);
        }
        let events = (0..recent.end()).map(|mut position| decode(&recent.take(&mut position)));
        let gaps: Vec<_> = events.map(|event| event.at.map(|_| event.missed)).collect();
        assert_eq!(gaps, [None, Some(3), None, Some(1), Some(0), None]);
    }
}
