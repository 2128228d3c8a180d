//! A node's events on its disk. An append is one write and no sync, so it outlives the process but
//! not always the machine.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_proto::{Replies, time, v1::Event};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;

use crate::{Feed, Reader, VERSION, cursor::Cursor, format, gap, segments::Segments};

/// About 400,000 events with a few labels each.
const DEFAULT_BYTES: u64 = 64 << 20;
/// A file's time comes from a coarser clock than an event's.
const FILE_TIME_SLACK: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Log(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub directory: PathBuf,
    pub segments: Mutex<Segments>,
    pub appended: watch::Sender<()>,
    cursor: Cursor,
    forwarded: watch::Sender<u64>,
}

impl Log {
    pub fn open(directory: impl AsRef<Path>) -> io::Result<Self> {
        Self::with_capacity(directory, DEFAULT_BYTES)
    }

    /// Keeps about `bytes` of the newest events.
    pub fn with_capacity(directory: impl AsRef<Path>, bytes: u64) -> io::Result<Self> {
        let directory = directory.as_ref();
        fs::create_dir_all(directory)?;
        let (segments, torn) = Segments::open(directory, bytes)?;
        let (cursor, mut forwarded) = Cursor::open(directory)?;
        if forwarded > segments.end {
            // A power cut took the tail, whose numbers will be used again.
            forwarded = segments.end;
            cursor.save(forwarded)?;
        }
        let log = Self(Arc::new(Shared {
            directory: directory.into(),
            segments: Mutex::new(segments),
            appended: watch::Sender::new(()),
            cursor,
            forwarded: watch::Sender::new(forwarded),
        }));
        if torn {
            tracing::warn!("the event log's tail was torn");
            log.append(gap(0));
        }
        Ok(log)
    }

    /// Sets the event's version, and its time if it has none. One that cannot be written becomes a
    /// gap.
    pub fn append(&self, mut event: Event) {
        event.version = VERSION;
        event.at.get_or_insert_with(time::now);
        let frame = format::frame(&event.encode_to_vec());
        let written = self.0.segments.lock().append(&frame);
        self.0.appended.send_replace(());
        match written {
            Ok(()) => metrics::counter!("coppice_events_total").increment(1),
            Err(error) => tracing::warn!(%error, sandbox = event.sandbox_id, "an event is lost"),
        }
    }

    /// Reads from the forwarding cursor on.
    pub fn unforwarded(&self) -> Reader {
        Reader::new(self.clone(), *self.0.forwarded.borrow())
    }

    /// Moves the forwarding cursor past all that `reader` has returned.
    pub fn mark_forwarded(&self, reader: &Reader) {
        if let Err(error) = self.0.cursor.save(reader.position()) {
            tracing::warn!(%error, "cannot save the events' cursor, so a restart will repeat some");
        }
        self.0.forwarded.send_replace(reader.position());
    }

    /// How many events lie past the forwarding cursor.
    pub fn backlog(&self) -> u64 {
        self.end().saturating_sub(*self.0.forwarded.borrow())
    }

    /// Waits until the forwarding cursor has passed the events that were appended before the call.
    pub async fn forwarded(&self) {
        let end = self.end();
        _ = self.0.forwarded.subscribe().wait_for(|position| *position >= end).await;
    }

    pub(crate) fn end(&self) -> u64 {
        self.0.segments.lock().end
    }

    fn first_number_since(&self, since: SystemTime) -> u64 {
        let segments = self.0.segments.lock();
        let recent = segments.kept.iter().find(|it| it.written + FILE_TIME_SLACK >= since);
        recent.map_or(segments.end, |segment| segment.first)
    }
}

#[async_trait::async_trait]
impl Feed for Log {
    async fn watch(&self, since: Option<SystemTime>) -> tonic::Result<Replies<Event>> {
        let live = self.end();
        let start = since.map_or(live, |since| self.first_number_since(since).min(live));
        let batches =
            stream::unfold(Reader::new(self.clone(), start), move |mut reader| async move {
                let numbers = reader.position()..;
                let batch = numbers.zip(reader.next().await).filter(move |(number, event)| {
                    *number >= live || Some(time::system(event.at)) >= since
                });
                Some((stream::iter(batch.map(|(_, event)| Ok(event))), reader))
            });
        Ok(batches.flatten().boxed())
    }
}
