//! Reads past events for one watcher, with a consumer of its own, up to where the live one stood.

use std::{
    thread,
    time::{Duration, Instant, SystemTime},
};

use coppice_events::gap;
use coppice_proto::{Reason, time, v1::Event};
use rdkafka::{Message, Offset, error::KafkaError};
use tokio::sync::mpsc;

use crate::{
    Config, Error,
    client::{self, Consumer},
    recent,
    topic::{self, Offsets},
};

/// The longest silence of Kafka's that a replay sits out.
const SILENCE: Duration = Duration::from_secs(10);
/// How long, in all, a slow watcher may keep its turn from others.
const MAX_WAITING: Duration = Duration::from_secs(30);
const WAIT_STEP: Duration = Duration::from_millis(2);

pub struct Replay {
    pub config: Config,
    pub since: SystemTime,
    pub ends: Offsets,
    /// Its capacity is at least two: the last place is kept for a gap or an error.
    pub watcher: mpsc::Sender<tonic::Result<Event>>,
}

impl Replay {
    /// Blocks.
    pub fn run(self) {
        if let Err(error) = self.read() {
            let status = Reason::Unavailable.error(format!("reading past events: {error}"));
            _ = self.watcher.try_send(Err(status));
        }
    }

    fn read(&self) -> Result<(), Error> {
        let consumer = client::consumer(&self.config)?;
        let mut unread = self.starts(&consumer)?;
        topic::read_from(&consumer, &self.config.topic, &unread)?;

        let (mut heard, mut waited) = (Instant::now(), Duration::ZERO);
        while !unread.is_empty() && !self.watcher.is_closed() {
            let record = match consumer.poll(Duration::from_millis(200)) {
                Some(Ok(record)) => record,
                Some(Err(KafkaError::PartitionEOF(partition))) => {
                    unread.remove(&partition);
                    continue;
                }
                _ if heard.elapsed() < SILENCE => continue,
                _ => return Err(Error::Unreachable("it has stopped sending".into())),
            };
            let (offset, end) = (record.offset(), self.ends[&record.partition()]);
            if offset + 1 >= end {
                unread.remove(&record.partition());
            }
            let event = recent::decode(record.payload().unwrap_or_default());
            if offset < end && time::system(event.at) >= self.since {
                if !self.wait_for_room(&mut waited) {
                    _ = self.watcher.try_send(Ok(gap(0)));
                    break;
                }
                _ = self.watcher.try_send(Ok(event));
            }
            heard = Instant::now();
        }
        Ok(())
    }

    /// A record's time is when it was forwarded, which is never before its event's.
    fn starts(&self, consumer: &Consumer) -> Result<Offsets, Error> {
        let millis = self.since.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let time = Offset::Offset(millis.as_millis().try_into().unwrap_or(i64::MAX));
        let partitions = self.ends.keys().copied();
        let mut starts = topic::offsets_at(consumer, &self.config.topic, partitions, time)?;
        starts.retain(|partition, start| self.ends.get(partition).is_some_and(|end| *start < *end));
        Ok(starts)
    }

    fn wait_for_room(&self, waited: &mut Duration) -> bool {
        while self.watcher.capacity() < 2 {
            if *waited >= MAX_WAITING || self.watcher.is_closed() {
                return false;
            }
            let began = Instant::now();
            thread::sleep(WAIT_STEP);
            *waited += began.elapsed();
        }
        true
    }
}
