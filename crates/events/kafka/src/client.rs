//! librdkafka's clients. Asking one for metadata blocks, and so does dropping one, so both happen
//! on plain threads, for which no runtime waits at exit.

use std::{thread, time::Duration};

use parking_lot::Mutex;
use rdkafka::{
    ClientContext,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
};

use crate::{Config, Error};

/// For one question to the brokers.
pub const PATIENCE: Duration = Duration::from_secs(5);
pub const RETRY_AFTER: Duration = Duration::from_millis(500);

pub type Consumer = BaseConsumer<Context>;

/// Keeps librdkafka's many messages about one outage out of the log, and remembers their cause.
#[derive(Default)]
pub struct Context {
    pub cause: Mutex<Option<String>>,
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.cause.lock() = Some(reason.into());
        }
    }
}

impl ConsumerContext for Context {}

pub fn consumer(config: &Config) -> Result<Consumer, Error> {
    let mut client = config.client();
    client
        // librdkafka wants a name in order to assign partitions. No group is joined or written.
        .set("group.id", "coppice-gateway")
        .set("enable.auto.commit", "false")
        .set("enable.auto.offset.store", "false")
        .set("auto.offset.reset", "earliest")
        .set("enable.partition.eof", "true")
        .set("queued.max.messages.kbytes", "8192")
        .set("fetch.queue.backoff.ms", "10");
    Ok(client.create_with_context(Context::default())?)
}

pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    thread::Builder::new().name("kafka".into()).spawn(work)?;
    Ok(())
}

/// Before another try.
pub fn report(task: &'static str, error: &Error) {
    use RDKafkaErrorCode::{LeaderNotAvailable, NotLeaderForPartition};
    // Both follow the making of a topic, and so every cluster's first start.
    if let Error::TopicNotReady(_)
    | Error::Kafka(KafkaError::MetadataFetch(LeaderNotAvailable | NotLeaderForPartition)) = error
    {
        tracing::info!(task, "waiting for the Kafka topic's leaders");
    } else {
        metrics::counter!("coppice_kafka_failures_total", "task" => task).increment(1);
        tracing::warn!(task, %error, "events wait for Kafka");
    }
}
