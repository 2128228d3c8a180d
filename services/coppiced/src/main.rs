//! All of Coppice's services in one process, for one machine.

mod options;
mod serve;
mod switchboard;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use coppice_node_host::{check, isolate};
use tokio::runtime::Runtime;

use crate::options::{Command, Options};

fn main() -> ExitCode {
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
    match options.command.take() {
        Some(Command::Check) => check::report(&options.node),
        Some(Command::Child(child)) => child.run(),
        None => {
            isolate(&options.data_dir)?;
            check::require(&options.node)?;
            let _telemetry = coppice_telemetry::init("coppiced", &options.telemetry())?;
            Runtime::new()?.block_on(serve::run(options))
        }
    }
}
