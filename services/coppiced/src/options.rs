use std::{net::SocketAddr, path::PathBuf};

use clap::{Parser, Subcommand, builder::BoolishValueParser};
use coppice_net::EgressConfig;
use coppice_node_host::Child;
use coppice_telemetry::LogFormat;

/// Runs Coppice on this machine. It needs root.
#[derive(Parser)]
#[command(version)]
pub struct Options {
    /// Where records, snapshots and client.env are kept
    #[arg(long, env = "COPPICE_DATA_DIR", default_value = "/var/lib/coppice", global = true)]
    pub data_dir: PathBuf,
    /// The gRPC API's address. Port 0 picks free ports, for the E2B side too
    #[arg(long, env = "COPPICE_LISTEN", default_value = "127.0.0.1:7700")]
    pub listen: SocketAddr,
    /// A PEM certificate chain, which puts TLS on the gRPC API
    #[arg(long, env = "COPPICE_TLS_CERT", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, env = "COPPICE_TLS_KEY", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Serve /metrics and /healthz at this address
    #[arg(long, env = "COPPICE_METRICS", value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
    /// Send traces to this OTLP/gRPC collector
    #[arg(long, env = "COPPICE_OTLP", value_name = "URL", hide_env_values = true)]
    otlp: Option<String>,
    /// Write logs as JSON, one object a line
    #[arg(long, env = "COPPICE_LOG_JSON", value_parser = BoolishValueParser::new())]
    log_json: bool,
    #[command(flatten)]
    pub node: coppice_node_host::Options,
    #[command(flatten, next_help_heading = "Outbound network")]
    pub egress: EgressConfig,
    #[command(flatten, next_help_heading = "E2B")]
    pub e2b: coppice_gateway_e2b::Config,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Says whether this machine can run sandboxes, and on which hypervisor
    Check,
    #[command(flatten)]
    Child(Child),
}

impl Options {
    pub fn telemetry(&self) -> coppice_telemetry::Config {
        coppice_telemetry::Config {
            metrics_address: self.metrics,
            otlp_endpoint: self.otlp.clone(),
            log_format: if self.log_json { LogFormat::Json } else { LogFormat::Text },
            ..Default::default()
        }
    }
}
