//! One Kafka for all tests, since a JVM is slow to start. Each test has a topic of its own.

use std::sync::LazyLock;

use coppice_events::Log;
use coppice_events_kafka::{Config, Mechanism, Sasl, Tls, forward};
use coppice_proto::ids;
use coppice_test_servers::{Kafka, PASSWORD, USER};
use tempfile::{TempDir, tempdir};
use tokio::{sync::RwLock, task::JoinHandle};

/// A test that kills it holds it for writing.
pub static KAFKA: LazyLock<RwLock<Kafka>> = LazyLock::new(|| RwLock::new(Kafka::start_secure()));

pub fn new_topic(kafka: &Kafka) -> Config {
    let (user, password) = (USER.into(), PASSWORD.into());
    Config {
        brokers: vec![kafka.address()],
        topic: ids::random(),
        partitions: 3,
        replicas: None,
        tls: Some(Tls { ca: Some(kafka.tls().ca.clone()), ..Tls::default() }),
        sasl: Some(Sasl { mechanism: Mechanism::Plain, user, password }),
    }
}

/// A log and its forwarder.
pub struct Node {
    pub log: Log,
    directory: TempDir,
    forwarder: JoinHandle<()>,
}

impl Node {
    pub fn start(config: &Config) -> Self {
        Self::start_in(tempdir().unwrap(), config)
    }

    /// Without a flush, as after a crash.
    pub async fn restart(self, config: &Config) -> Self {
        self.forwarder.abort();
        self.forwarder.await.unwrap_err();
        Self::start_in(self.directory, config)
    }

    fn start_in(directory: TempDir, config: &Config) -> Self {
        let log = Log::open(&directory).unwrap();
        let forwarder = tokio::spawn(forward(log.clone(), config).unwrap());
        Self { log, directory, forwarder }
    }
}
