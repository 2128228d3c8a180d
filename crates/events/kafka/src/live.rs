//! A gateway's one consumer of new records. It keeps its own offsets, so a new connection goes on
//! exactly where the last one failed.

use std::{
    thread,
    time::{Duration, Instant},
};

use rdkafka::{Message, Offset, error::KafkaError};
use tokio::sync::watch;

use crate::{
    Config, Error,
    client::{self, Consumer, RETRY_AFTER},
    recent::Recent,
    topic::{self, Offsets},
};

/// How soon added partitions, and a broker that has fallen silent, are noticed.
const CHECK_EVERY: Duration = Duration::from_secs(10);
const POLL_FOR: Duration = Duration::from_secs(1);

/// Blocks until the feed and all its watchers are gone.
pub fn follow(config: &Config, recent: &watch::Sender<Recent>) {
    while let Err(error) = follow_until_failure(config, recent) {
        client::report("watch", &error);
        thread::sleep(RETRY_AFTER);
    }
}

fn follow_until_failure(config: &Config, recent: &watch::Sender<Recent>) -> Result<(), Error> {
    let consumer = client::consumer(config)?;
    let mut assigned = Vec::new();
    while !recent.is_closed() {
        let mut partitions = topic::partitions(&consumer, config)?;
        partitions.sort_unstable();
        if partitions != assigned {
            let offsets = starts(&consumer, config, &partitions, recent)?;
            topic::read_from(&consumer, &config.topic, &offsets)?;
            recent.send_modify(|recent| recent.offsets = offsets);
            assigned = partitions;
        }
        let checked = Instant::now();
        while checked.elapsed() < CHECK_EVERY && !recent.is_closed() {
            match consumer.poll(POLL_FOR) {
                Some(Ok(record)) => recent.send_modify(|recent| {
                    let value = record.payload().unwrap_or_default();
                    recent.add(record.partition(), record.offset(), value);
                }),
                None | Some(Err(KafkaError::PartitionEOF(_))) => {}
                Some(Err(error @ KafkaError::MessageConsumptionFatal(_))) => Err(error)?,
                // librdkafka tries again by itself.
                Some(Err(error)) => tracing::debug!(%error, "a fetch failed"),
            }
        }
    }
    Ok(())
}

/// The partitions' ends at first. From then on, a new partition is read from its beginning.
fn starts(
    consumer: &Consumer,
    config: &Config,
    partitions: &[i32],
    recent: &watch::Sender<Recent>,
) -> Result<Offsets, Error> {
    let mut known = recent.borrow().offsets.clone();
    if known.is_empty() {
        known =
            topic::offsets_at(consumer, &config.topic, partitions.iter().copied(), Offset::End)?;
    }
    Ok(partitions.iter().map(|it| (*it, known.get(it).copied().unwrap_or(0))).collect())
}
