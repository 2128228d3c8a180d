//! Times what a trainer waits for. `docs/performance.md` gives the method.
//!
//! `driver` starts servers, and beside each a `worker` that measures groups of `rows`.

mod driver;
mod host;
mod losses;
mod metrics;
mod options;
mod reference;
mod rows;
mod worker;
mod workload;

use std::net::TcpListener;

use anyhow::Result;
use clap::Parser;
use coppice_proto::guest::{ENVD_PORT, GUEST_ADDRESS};

use crate::options::{Options, Part};

fn main() -> Result<()> {
    let options = Options::parse();
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match &options.part {
        None => runtime()?.block_on(driver::run(&options)),
        Some(Part::Worker { job }) => {
            let job: worker::Job = serde_json::from_str(job)?;
            if job.owns_server {
                host::isolate()?;
            }
            runtime()?.block_on(worker::run(job))
        }
        Some(Part::Envd) => {
            let listener = TcpListener::bind((GUEST_ADDRESS, ENVD_PORT))?;
            println!("listening");
            Ok(coppice_envd::serve_commands(listener)?)
        }
    }
}
