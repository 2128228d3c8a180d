//! Lifecycle events, as a Kafka consumer and a `Watch` see them.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use coppice_client::v1::{self, EventKind::*};
use coppice_test_servers::{PASSWORD, USER};
use coppice_tests::{Cluster, PATIENCE, Party, SandboxExt};
use futures::TryStreamExt;
use prost::Message as _;
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
};
use tokio::time::timeout;

/// Each sandbox's events by epoch and sequence, which also drops repeats.
#[derive(Default)]
struct Histories(BTreeMap<String, BTreeMap<(u64, u64), v1::EventKind>>);

impl Histories {
    fn add(&mut self, event: &v1::Event) {
        assert_eq!(event.version, 1);
        assert_ne!(event.kind(), Gap);
        let history = self.0.entry(event.sandbox_id.clone()).or_default();
        let earlier = history.insert((event.epoch, event.sequence), event.kind());
        assert!(earlier.is_none_or(|kind| kind == event.kind()), "two events in {event:?}'s place");
    }

    /// Whether the sandbox has ended, and no number before that is missing.
    fn is_whole(&self, id: &str) -> bool {
        self.0.get(id).is_some_and(|history| {
            history.values().next_back() == Some(&Ended)
                && history.keys().map(|key| key.1).eq(1..=history.len() as u64)
        })
    }

    fn of(&self, id: &str) -> Vec<v1::EventKind> {
        self.0[id].values().copied().collect()
    }
}

#[tokio::test]
async fn a_consumer_can_order_all_events_and_misses_none_from_a_kafka_outage() {
    let mut cluster = Cluster::with_secure_kafka();
    let client = cluster.client().await;
    let mut watch = client.watch(<_>::default()).await.unwrap();
    let traveller = client.create("base").await.unwrap();
    let checkpoint = traveller.checkpoint().await.unwrap();
    traveller.rollback(&checkpoint.id).await.unwrap();

    cluster.kill(Party::Kafka);
    let newcomer = client.create("base").await.unwrap();
    newcomer.delete().await.unwrap();
    let (child, first) = (traveller.child().await, cluster.node_of(&traveller).await);
    child.delete().await.unwrap();
    // The traveller's later events come from the other node, and can overtake these.
    assert_eq!(client.drain_node(&cluster.id(first)).await.unwrap().moved, 1);
    // Unsent events outlive their node's process.
    cluster.kill(first);
    cluster.start_again(Party::Kafka);
    traveller.delete().await.unwrap();
    cluster.start_again(first);

    let expected = [
        (traveller.id(), &[Created, SnapshotTaken, RolledBack, Paused, Resumed, Ended][..]),
        (newcomer.id(), &[Created, Ended]),
        (child.id(), &[Created, Ended]),
    ];
    let all_whole = |histories: &Histories| expected.iter().all(|(id, _)| histories.is_whole(id));
    let (consumed, mut watched) = (consume(&cluster, all_whole), Histories::default());
    while !all_whole(&watched) {
        let next = timeout(PATIENCE, watch.try_next()).await;
        watched.add(&next.unwrap_or_else(|_| panic!("only {:?}", watched.0)).unwrap().unwrap());
    }
    for (id, kinds) in expected {
        assert_eq!(consumed.of(id), kinds);
        assert_eq!(watched.of(id), kinds);
    }
}

/// Reads the topic from its beginning, as any program could.
fn consume(cluster: &Cluster, is_enough: impl Fn(&Histories) -> bool) -> Histories {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", cluster.kafka().address())
        .set("group.id", "a-test")
        .set("enable.auto.commit", "false")
        .set("security.protocol", "sasl_ssl")
        .set("ssl.ca.location", cluster.kafka().tls().ca.to_string_lossy())
        .set("sasl.mechanism", "PLAIN")
        .set("sasl.username", USER)
        .set("sasl.password", PASSWORD);
    let consumer: BaseConsumer = cluster.switch().inside(|| config.create()).unwrap();
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_range("coppice-events", 0, 2);
    partitions.set_all_offsets(Offset::Beginning).unwrap();
    consumer.assign(&partitions).unwrap();

    let (mut histories, began) = (Histories::default(), Instant::now());
    while !is_enough(&histories) {
        assert!(began.elapsed() < PATIENCE, "only {:?}", histories.0);
        if let Some(Ok(record)) = consumer.poll(Duration::from_secs(1)) {
            let event = v1::Event::decode(record.payload().unwrap()).unwrap();
            assert_eq!(record.key(), Some(event.sandbox_id.as_bytes()));
            histories.add(&event);
        }
    }
    histories
}
