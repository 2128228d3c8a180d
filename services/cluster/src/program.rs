//! What every program does first and last.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Args, Command, FromArgMatches};
use coppice_node_host::{asked_to_stop, raise_open_files};
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

use crate::config::Config;

/// For work that cannot be cancelled, such as looking up a name.
const LAST_WAIT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub(crate) struct ConfigFlag {
    /// The TOML configuration [default: /etc/coppice/coppice.toml, if it exists]
    #[arg(long, env = "COPPICE_CONFIG", value_name = "FILE", global = true)]
    config: Option<PathBuf>,
}

impl ConfigFlag {
    pub fn load(&self) -> Result<Config> {
        Config::load(self.config.as_deref())
    }
}

/// The whole of a program that takes only `--config`.
pub fn service(
    name: &'static str,
    about: &'static str,
    work: impl AsyncFnOnce(&Config, CancellationToken) -> Result<()>,
) -> ExitCode {
    let command = Command::new(name).version(env!("CARGO_PKG_VERSION"));
    let matches = ConfigFlag::augment_args(command).about(about).get_matches();
    let flag = ConfigFlag::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    exit(name, flag.load().and_then(|config| run(name, &config, work)))
}

/// The token is cancelled when the program is asked to stop.
pub(crate) fn run(
    name: &str,
    config: &Config,
    work: impl AsyncFnOnce(&Config, CancellationToken) -> Result<()>,
) -> Result<()> {
    raise_open_files()?;
    let _telemetry = coppice_telemetry::init(name, &config.table()?)?;
    let runtime = Runtime::new()?;
    let outcome = runtime.block_on(async {
        let (signal, stop) = (asked_to_stop()?, CancellationToken::new());
        let cancel_on_drop = stop.clone().drop_guard();
        tokio::spawn(async move {
            signal.await;
            drop(cancel_on_drop);
        });
        work(config, stop).await
    });
    runtime.shutdown_timeout(LAST_WAIT);
    outcome
}

pub(crate) fn exit(name: &str, outcome: Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{name}: {error:#}");
            ExitCode::FAILURE
        }
    }
}
