//! All of Coppice's services in one process, for one machine.

mod base_template;
mod check;
mod client_env;
mod disk_process;
mod host;
mod hypervisor;
mod options;
mod serve;

use std::{
    io::{IsTerminal, stderr},
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;
use tokio::runtime::Runtime;
use tracing_subscriber::EnvFilter;

use crate::options::{Command, Options};

fn main() -> ExitCode {
    let filter = EnvFilter::try_from_env("COPPICE_LOG")
        .unwrap_or_else(|_| "info,fuser=error,libublk=warn".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter);
    logs.with_writer(stderr).with_ansi(stderr().is_terminal()).init();
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("coppiced: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(mut options: Options) -> Result<()> {
    options.data_dir = std::path::absolute(&options.data_dir)?;
    match options.command {
        Some(Command::Check) => check::report(&options),
        Some(Command::DiskServer) => Runtime::new()?.block_on(disk_process::run(&options)),
        None => {
            host::isolate()?;
            check::require(&options)?;
            Runtime::new()?.block_on(serve::run(options))
        }
    }
}
