//! From a node's log to the topic. The log's cursor moves only past what Kafka has acknowledged,
//! and after any failure a new producer starts from the cursor.

use std::{convert::Infallible, time::Duration};

use coppice_events::{Log, gap};
use coppice_proto::v1::Event;
use futures::future::join;
use metrics::{counter, gauge};
use prost::Message;
use rdkafka::{
    error::{KafkaError, RDKafkaErrorCode},
    producer::{DeliveryFuture, FutureProducer, FutureRecord},
};
use tokio::{sync::oneshot, time};

use crate::{
    Config, Error,
    client::{self, Context, RETRY_AFTER},
    topic,
};

const FLUSH_WITHIN: Duration = Duration::from_secs(3);
/// After a small batch, events gather for a moment. Otherwise a busy node would make a request of
/// Kafka, and every gateway another, for each few events.
const GATHER_FOR: Duration = Duration::from_millis(50);
const SMALL_BATCH_BYTES: usize = 64 << 10;
const MEASURE_EVERY: Duration = Duration::from_secs(1);

/// Forwards `log` for as long as the future is polled: in order, at least once, keyed by sandbox.
pub fn forward(log: Log, config: &Config) -> Result<impl Future<Output = ()> + use<>, Error> {
    config.check()?;
    let config = config.clone();
    Ok(async move {
        let forwarding = async {
            loop {
                let Err(error) = forward_until_failure(&log, &config).await;
                client::report("forward", &error);
                time::sleep(RETRY_AFTER).await;
            }
        };
        let measuring = async {
            loop {
                gauge!("coppice_events_unforwarded").set(log.backlog() as f64);
                time::sleep(MEASURE_EVERY).await;
            }
        };
        join(forwarding, measuring).await;
    })
}

/// For a clean stop: gives a running [`forward`] a moment to catch up. What is left goes out after
/// the next start.
pub async fn flush(log: &Log) {
    if time::timeout(FLUSH_WITHIN, log.forwarded()).await.is_err() {
        tracing::warn!(events = log.backlog(), "stopping with events that Kafka does not have yet");
    }
}

async fn forward_until_failure(log: &Log, config: &Config) -> Result<Infallible, Error> {
    let connection = connect(config).await?;
    let send = |event: &Event| connection.send(&config.topic, event);
    let mut reader = log.unforwarded();
    loop {
        let events = reader.next().await;
        for delivery in events.iter().map(send).collect::<Result<Vec<_>, _>>()? {
            match acknowledged(delivery).await {
                // Sent again, it would hold up all that follow it for ever.
                Err(KafkaError::MessageProduction(RDKafkaErrorCode::MessageSizeTooLarge)) => {
                    acknowledged(send(&gap(1))?).await?;
                    counter!("coppice_events_dropped_total").increment(1);
                }
                outcome => outcome?,
            }
        }
        log.mark_forwarded(&reader);
        counter!("coppice_events_dropped_total").increment(events.iter().map(|it| it.missed).sum());
        if events.iter().map(Event::encoded_len).sum::<usize>() < SMALL_BATCH_BYTES {
            time::sleep(GATHER_FOR).await;
        }
    }
}

async fn acknowledged(delivery: DeliveryFuture) -> Result<(), KafkaError> {
    delivery.await.map_err(|_| KafkaError::Canceled)?.map(drop).map_err(|(error, _)| error)
}

/// Once the topic exists.
async fn connect(config: &Config) -> Result<Connection, Error> {
    let (answer, answered) = oneshot::channel();
    let config = config.clone();
    client::spawn(move || _ = answer.send(producer(&config).map(|it| Connection(Some(it)))))?;
    answered.await.map_err(|_| KafkaError::Canceled)?
}

fn producer(config: &Config) -> Result<FutureProducer<Context>, Error> {
    topic::partitions(&client::consumer(config)?, config)?;
    let mut client = config.client();
    client
        .set("enable.idempotence", "true")
        .set("partitioner", "murmur2_random")
        .set("message.timeout.ms", "30000");
    Ok(client.create_with_context(Context::default())?)
}

/// Closes its producer on another thread.
struct Connection(Option<FutureProducer<Context>>);

impl Connection {
    fn send(&self, topic: &str, event: &Event) -> Result<DeliveryFuture, KafkaError> {
        let value = event.encode_to_vec();
        let record = FutureRecord::to(topic).key(&event.sandbox_id).payload(&value);
        let producer = self.0.as_ref().ok_or(KafkaError::Canceled)?;
        producer.send_result(record).map_err(|(error, _)| error)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let producer = self.0.take();
        _ = client::spawn(move || drop(producer));
    }
}
