use std::{fmt, net::SocketAddr};

use serde::Deserialize;

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where `/metrics` and `/healthz` are served. Unset: nothing is measured.
    pub metrics_address: Option<SocketAddr>,
    /// A collector's OTLP/gRPC URL. Unset or empty: nothing is traced.
    pub otlp_endpoint: Option<String>,
    /// The share of requests that are traced, of those whose caller did not decide.
    pub sample_ratio: f64,
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    /// Text on a terminal, and JSON elsewhere.
    #[default]
    Auto,
    Json,
    Text,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            metrics_address: None,
            otlp_endpoint: None,
            sample_ratio: 1.0,
            log_format: LogFormat::Auto,
        }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A URL can hold a password.
        let endpoint = self.otlp_endpoint.as_deref().and_then(|url| url.rsplit('@').next());
        formatter
            .debug_struct("Config")
            .field("metrics_address", &self.metrics_address)
            .field("otlp_endpoint", &endpoint)
            .field("sample_ratio", &self.sample_ratio)
            .field("log_format", &self.log_format)
            .finish()
    }
}
