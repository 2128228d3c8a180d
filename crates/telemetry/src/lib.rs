//! Logs, traces and metrics for the server programs.
//!
//! Libraries need only `tracing` and `metrics`. An info span with the target `phase` is traced, and
//! timed as part of the RPC that it runs under. Programs call [`init`] and [`serve`], wrap their
//! servers in [`ServerLayer`], and wrap their links with [`traced`].

mod call;
mod child;
mod config;
mod logs;
mod operation;
mod phases;
mod process;
mod prometheus;
mod propagation;
mod server;
mod traces;

use std::{io, net::SocketAddr, time::Duration};

use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::{layer::SubscriberExt, util::SubscriberInitExt};

pub use crate::{
    child::{include_child, serve_to_parent},
    config::{Config, LogFormat},
    prometheus::serve,
    propagation::traced,
    server::{Observed, ServerLayer},
};

/// All that a dead collector can add to a program's exit.
const FLUSH_WITHIN: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("COPPICE_LOG is not a filter such as `info,coppice_node=debug`: {0}")]
    Filter(tracing_subscriber::filter::ParseError),
    #[error("otlp_endpoint must be a URL such as `http://collector:4317`")]
    Endpoint,
    #[error("sample_ratio must be from 0 to 1, not {0}")]
    Ratio(f64),
    #[error("cannot serve metrics on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    #[error("cannot set up telemetry: {0}")]
    Setup(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    fn setup(cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Setup(cause.into())
    }
}

/// Dropping it sends the last spans.
#[must_use = "traces end when it is dropped"]
pub struct Guard(Option<SdkTracerProvider>);

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(provider) = &self.0 {
            _ = provider.shutdown_with_timeout(FLUSH_WITHIN);
        }
    }
}

/// Call it once, before making any link, inside a runtime or not. It starts threads if metrics or
/// traces are on.
pub fn init(service_name: &str, config: &Config) -> Result<Guard, Error> {
    let logs = logs::layer(config.log_format)?;
    let provider = traces::provider(service_name, config)?;
    let measured = config.metrics_address.is_some();
    if measured {
        prometheus::install()?;
    }
    tracing_subscriber::registry()
        .with(logs)
        .with(measured.then(phases::layer))
        .with(provider.as_ref().map(traces::layer))
        .try_init()
        .map_err(Error::setup)?;
    Ok(Guard(provider))
}
