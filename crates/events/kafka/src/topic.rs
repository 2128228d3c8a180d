//! Questions about the topic. They all block.

use std::{collections::BTreeMap, time::Duration};

use rdkafka::{
    Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    consumer::Consumer as _,
    error::{KafkaError, RDKafkaErrorCode},
};

use crate::{
    Config, Error,
    client::{Consumer, Context, PATIENCE},
};

/// By partition.
pub type Offsets = BTreeMap<i32, i64>;

/// Creates the topic if it is missing. A failure can cost the consumer some of its records.
pub fn partitions(consumer: &Consumer, config: &Config) -> Result<Vec<i32>, Error> {
    let metadata = consumer.fetch_metadata(Some(&config.topic), PATIENCE).map_err(|error| {
        // Polling is what tells the context of a refused password or certificate.
        while consumer.poll(Duration::from_millis(10)).is_some_and(|it| it.is_err()) {}
        let cause = consumer.context().cause.lock().take();
        Error::Unreachable(cause.unwrap_or_else(|| error.to_string()))
    })?;
    let not_ready = || Error::TopicNotReady(config.topic.clone());
    let topic = metadata.topics().first().ok_or_else(not_ready)?;
    match topic.error().map(RDKafkaErrorCode::from) {
        None => Ok(topic.partitions().iter().map(|partition| partition.id()).collect()),
        Some(RDKafkaErrorCode::UnknownTopicOrPartition) => create(config).and(Err(not_ready())),
        Some(code) => Err(KafkaError::MetadataFetch(code).into()),
    }
}

fn create(config: &Config) -> Result<(), Error> {
    let admin: AdminClient<Context> = config.client().create_with_context(Context::default())?;
    let replicas = TopicReplication::Fixed(config.replicas.map_or(-1, i32::from));
    let topic = NewTopic::new(&config.topic, config.partitions.into(), replicas);
    let options = AdminOptions::new().request_timeout(Some(PATIENCE));
    match futures::executor::block_on(admin.create_topics([&topic], &options))?.pop() {
        Some(Err((_, code))) if code != RDKafkaErrorCode::TopicAlreadyExists => {
            Err(KafkaError::AdminOp(code).into())
        }
        _ => Ok(()),
    }
}

/// The first offsets from `time` on: milliseconds since the epoch, or [`Offset::End`]. A partition
/// with no record that late is left out.
pub fn offsets_at(
    consumer: &Consumer,
    topic: &str,
    partitions: impl Iterator<Item = i32>,
    time: Offset,
) -> Result<Offsets, Error> {
    let question = list(topic, partitions.map(|partition| (partition, time)))?;
    let mut offsets = Offsets::new();
    for answer in consumer.offsets_for_times(question, PATIENCE)?.elements() {
        answer.error()?;
        if let Offset::Offset(offset) = answer.offset() {
            offsets.insert(answer.partition(), offset);
        }
    }
    Ok(offsets)
}

pub fn read_from(consumer: &Consumer, topic: &str, offsets: &Offsets) -> Result<(), Error> {
    let starts = offsets.iter().map(|(partition, offset)| (*partition, Offset::Offset(*offset)));
    Ok(consumer.assign(&list(topic, starts)?)?)
}

fn list(
    topic: &str,
    entries: impl Iterator<Item = (i32, Offset)>,
) -> Result<TopicPartitionList, Error> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in entries {
        list.add_partition_offset(topic, partition, offset)?;
    }
    Ok(list)
}
