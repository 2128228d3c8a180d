use std::{fmt, path::PathBuf};

use rdkafka::{ClientConfig, consumer::BaseConsumer};
use serde::Deserialize;

use crate::{Error, client::Context};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Each is `host:port`.
    pub brokers: Vec<String>,
    pub topic: String,
    /// Of the topic, if it has to be created.
    pub partitions: u16,
    /// Of the topic, if it has to be created. Unset: the brokers' default.
    pub replicas: Option<u16>,
    /// Unset: plaintext.
    pub tls: Option<Tls>,
    pub sasl: Option<Sasl>,
}

/// PEM files. They are read again after an outage.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tls {
    /// Unset: the system's roots.
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sasl {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: String,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub enum Mechanism {
    #[serde(rename = "PLAIN")]
    Plain,
    #[serde(rename = "SCRAM-SHA-256")]
    ScramSha256,
    #[serde(rename = "SCRAM-SHA-512")]
    ScramSha512,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            brokers: vec!["127.0.0.1:9092".into()],
            topic: "coppice-events".into(),
            partitions: 8,
            replicas: None,
            tls: None,
            sasl: None,
        }
    }
}

impl fmt::Debug for Sasl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Sasl");
        fields.field("mechanism", &self.mechanism).field("user", &self.user).finish_non_exhaustive()
    }
}

impl Config {
    /// Finds the mistakes that need no broker to show, unreadable certificates included.
    pub fn check(&self) -> Result<(), Error> {
        let legal = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
        let mistake = if self.brokers.is_empty() || self.brokers.iter().any(String::is_empty) {
            "brokers must list at least one host:port"
        } else if !(1..250).contains(&self.topic.len()) || !self.topic.chars().all(legal) {
            "topic must be 1 to 249 letters, digits, dots, dashes and underscores"
        } else if self.partitions == 0 || self.replicas == Some(0) {
            "partitions and replicas must be at least 1"
        } else if self.tls.as_ref().is_some_and(|it| it.certificate.is_some() != it.key.is_some()) {
            "tls.certificate and tls.key go together"
        } else {
            // Keeps OpenSSL from freeing its state at exit, under librdkafka's running threads.
            openssl_sys::init();
            let mut offline = self.client();
            offline.remove("bootstrap.servers");
            offline.create_with_context::<_, BaseConsumer<Context>>(Context::default())?;
            return Ok(());
        };
        Err(Error::Config(mistake.into()))
    }

    /// What producers and consumers share.
    pub(crate) fn client(&self) -> ClientConfig {
        let protocol = match (&self.sasl, &self.tls) {
            (None, None) => "plaintext",
            (None, Some(_)) => "ssl",
            (Some(_), None) => "sasl_plaintext",
            (Some(_), Some(_)) => "sasl_ssl",
        };
        let mut client = ClientConfig::new();
        client
            .set("bootstrap.servers", self.brokers.join(","))
            .set("client.id", "coppice")
            .set("security.protocol", protocol)
            .set("allow.auto.create.topics", "false")
            .set("enable.metrics.push", "false")
            .set("reconnect.backoff.max.ms", "1000")
            .set("socket.keepalive.enable", "true");
        if let Some(Tls { ca, certificate, key }) = &self.tls {
            for (name, path) in [("ca", ca), ("certificate", certificate), ("key", key)] {
                if let Some(path) = path {
                    client.set(format!("ssl.{name}.location"), path.to_string_lossy());
                }
            }
        }
        if let Some(Sasl { mechanism, user, password }) = &self.sasl {
            let mechanism = match mechanism {
                Mechanism::Plain => "PLAIN",
                Mechanism::ScramSha256 => "SCRAM-SHA-256",
                Mechanism::ScramSha512 => "SCRAM-SHA-512",
            };
            client.set("sasl.mechanism", mechanism);
            client.set("sasl.username", user).set("sasl.password", password);
        }
        client
    }
}
