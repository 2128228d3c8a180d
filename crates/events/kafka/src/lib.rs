//! Carries lifecycle events over Kafka: nodes [`forward`] their logs to one topic, and each gateway
//! reads it as a [`KafkaFeed`]. Both start while Kafka is down, and outlast its outages.

mod client;
mod config;
mod feed;
mod forward;
mod live;
mod recent;
mod replay;
mod topic;

use rdkafka::error::KafkaError;

pub use crate::{
    config::{Config, Mechanism, Sasl, Tls},
    feed::KafkaFeed,
    forward::{flush, forward},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Kafka's configuration: {0}")]
    Config(String),
    #[error("Kafka is out of reach: {0}")]
    Unreachable(String),
    #[error("topic {0} is not ready")]
    TopicNotReady(String),
    #[error(transparent)]
    Kafka(KafkaError),
    #[error("cannot start a thread: {0}")]
    Thread(#[from] std::io::Error),
}

impl From<KafkaError> for Error {
    fn from(error: KafkaError) -> Self {
        match error {
            // Its own text has the value, which can be a password.
            KafkaError::ClientConfig(_, _, key, _) => Self::Config(format!("{key} is not valid")),
            KafkaError::ClientCreation(cause) => Self::Config(cause),
            KafkaError::Nul(_) => Self::Config("a value has a NUL in it".into()),
            error => Self::Kafka(error),
        }
    }
}
