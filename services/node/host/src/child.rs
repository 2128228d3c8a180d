//! The keeper and the disk server are this program again, each in a process of its own.

use std::{
    env,
    net::SocketAddr,
    num::{NonZeroU32, NonZeroU64},
    path::PathBuf,
    process::Stdio,
};

use anyhow::{Context, Result, bail};
use coppice_telemetry::LogFormat;
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncReadExt, process::Command, runtime::Runtime};

use crate::{DiskChoice, HypervisorChoice, Options, disk_process, keeper_process};

/// Not arguments, since a collector's URL can hold a password.
const SETTINGS: &str = "COPPICE_CHILD_SETTINGS";
const LEAST_DISK_BANDWIDTH: u64 = 1 << 20;

/// The program must take these as subcommands, and call [`Child::run`].
#[derive(Clone, Copy, clap::Subcommand)]
pub enum Child {
    #[command(hide = true)]
    Keeper,
    #[command(hide = true)]
    DiskServer,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Settings {
    pub data_dir: PathBuf,
    pub assets: PathBuf,
    /// `None`: whichever runs here.
    pub firecracker: Option<bool>,
    pub disk: DiskChoice,
    pub cache_bytes: u64,
    pub disk_bandwidth: NonZeroU64,
    pub disk_operations: NonZeroU32,
    json_logs: Option<bool>,
    otlp_endpoint: Option<String>,
    sample_ratio: f64,
    /// Only switches measuring on. The service serves the figures.
    metrics_address: Option<SocketAddr>,
}

impl Settings {
    pub fn new(
        options: &Options,
        data_dir: PathBuf,
        telemetry: coppice_telemetry::Config,
    ) -> Result<Self> {
        Ok(Self {
            data_dir,
            assets: options.assets()?,
            firecracker: match options.hypervisor {
                HypervisorChoice::Auto => None,
                choice => Some(matches!(choice, HypervisorChoice::Firecracker)),
            },
            disk: options.disk,
            cache_bytes: options.cache_size.as_u64(),
            disk_bandwidth: NonZeroU64::new(options.disk_bandwidth.as_u64())
                .filter(|bytes| bytes.get() >= LEAST_DISK_BANDWIDTH)
                .context("the disk bandwidth must be at least 1 MiB; give it with a unit")?,
            disk_operations: options.disk_operations,
            json_logs: match telemetry.log_format {
                LogFormat::Auto => None,
                format => Some(matches!(format, LogFormat::Json)),
            },
            otlp_endpoint: telemetry.otlp_endpoint,
            sample_ratio: telemetry.sample_ratio,
            metrics_address: telemetry.metrics_address,
        })
    }

    fn telemetry(&self) -> coppice_telemetry::Config {
        coppice_telemetry::Config {
            metrics_address: self.metrics_address,
            otlp_endpoint: self.otlp_endpoint.clone(),
            sample_ratio: self.sample_ratio,
            log_format: match self.json_logs {
                None => LogFormat::Auto,
                Some(true) => LogFormat::Json,
                Some(false) => LogFormat::Text,
            },
        }
    }
}

impl Child {
    pub fn run(self) -> Result<()> {
        let settings = env::var(SETTINGS).context("only a node starts this command")?;
        let settings: Settings = serde_json::from_str(&settings)?;
        let name = format!("coppice-{}", self.name());
        let _telemetry = coppice_telemetry::init(&name, &settings.telemetry())?;
        let runtime = Runtime::new()?;
        match self {
            Self::Keeper => runtime.block_on(keeper_process::serve(settings)),
            Self::DiskServer => runtime.block_on(disk_process::serve(settings)),
        }
    }

    /// Returns once the child has printed that it is ready. Its stdin is a pipe.
    pub(crate) async fn start(self, settings: &Settings) -> Result<tokio::process::Child> {
        let name = self.name();
        let mut command = Command::new("/proc/self/exe");
        command.arg0(env::args_os().next().unwrap_or_default()).arg(name);
        command.env(SETTINGS, serde_json::to_string(settings)?);
        // In a group of its own, it outlasts Ctrl-C and can store what is being paused.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("starting the {name}"))?;
        let mut announcement = child.stdout.take().context("a child has no output")?;
        if announcement.read_u8().await.is_err() {
            bail!("the {name} did not start ({})", child.wait().await?);
        }
        Ok(child)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Keeper => "keeper",
            Self::DiskServer => "disk-server",
        }
    }
}
