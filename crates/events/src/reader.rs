//! Follows a log through its files, so a slow reader holds no memory.

use std::{fs::File, io, os::unix::fs::FileExt, time::Duration};

use coppice_proto::v1::Event;
use prost::Message;
use tokio::task::spawn_blocking;

use crate::{
    Log,
    format::{self, FRAME_OVERHEAD, HEADER, MAX_FRAME_BYTES},
    gap,
    segments::{self, Segment},
};

const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Reader {
    log: Log,
    /// The number of the next event to return.
    position: u64,
    place: Option<Place>,
}

/// Where a frame begins. It can lie before the reader's position.
#[derive(Clone, Copy)]
struct Place {
    segment: u64,
    offset: u64,
    number: u64,
}

impl Reader {
    pub(crate) fn new(log: Log, position: u64) -> Self {
        let segments = log.0.segments.lock();
        let newest = segments.kept.back().filter(|_| position == segments.end);
        let place =
            newest.map(|it| Place { segment: it.first, offset: it.bytes, number: position });
        drop(segments);
        Self { log, position, place }
    }

    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// Waits for the next events: consecutive ones, or one gap. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Vec<Event> {
        let mut appended = self.log.0.appended.subscribe();
        loop {
            while self.position >= self.log.end() {
                _ = appended.changed().await;
            }
            let mut moved = self.clone();
            let read = spawn_blocking(move || moved.read().map(|events| (events, moved)));
            match read.await.map_err(io::Error::other).flatten() {
                Ok((events, moved)) => {
                    *self = moved;
                    if !events.is_empty() {
                        return events;
                    }
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot read the event log");
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    fn read(&mut self) -> io::Result<Vec<Event>> {
        let (holder, following) = self.log.0.segments.lock().around(self.position);
        let Some(segment) = holder else { return Ok(self.skip_to(following)) };
        let start =
            Place { segment: segment.first, offset: HEADER.len() as u64, number: segment.first };
        let mut place = self.place.filter(|it| it.segment == segment.first).unwrap_or(start);

        let bytes = self.bytes_at(segment, place.offset)?;
        if format::payloads(&bytes).next().is_none() {
            self.place = Some(Place { offset: segment.bytes, number: following, ..place });
            return Ok(self.skip_to(following));
        }
        let mut events = Vec::new();
        for payload in format::payloads(&bytes) {
            if place.number >= self.position {
                events.push(Event::decode(payload).unwrap_or_else(|_| gap(1)));
            }
            place.number += 1;
            place.offset += (FRAME_OVERHEAD + payload.len()) as u64;
        }
        self.position = self.position.max(place.number);
        self.place = Some(place);
        Ok(events)
    }

    /// Nothing, if the segment is gone.
    fn bytes_at(&self, segment: Segment, offset: u64) -> io::Result<Vec<u8>> {
        let length = segment.bytes.saturating_sub(offset).min(MAX_FRAME_BYTES as u64);
        let mut bytes = vec![0; length as usize];
        let file = File::open(segments::path(&self.log.0.directory, segment.first));
        match file.and_then(|file| file.read_exact_at(&mut bytes, offset)) {
            Ok(()) => Ok(bytes),
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof => Ok(Vec::new()),
                _ => Err(error),
            },
        }
    }

    fn skip_to(&mut self, number: u64) -> Vec<Event> {
        let missed = number - std::mem::replace(&mut self.position, number);
        vec![gap(missed)]
    }
}
