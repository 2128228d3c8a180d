//! `coppice-node`.

mod id;

use std::{path::Path, process::ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use coppice_events::Log;
use coppice_node_host::{Child, Host, Surroundings, check, isolate};
use coppice_proto::Role;
use tokio_util::sync::CancellationToken;

use crate::{
    config::{self, Config},
    member::{Member, Serving},
    perimeter,
    program::{self, ConfigFlag},
};

const NAME: &str = "coppice-node";

/// Runs a Coppice cluster's sandboxes on this machine. It needs root
#[derive(Parser)]
#[command(name = NAME, version)]
struct Arguments {
    #[command(flatten)]
    config: ConfigFlag,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Says whether this machine can run sandboxes
    Check,
    #[command(flatten)]
    Child(Child),
}

pub fn main() -> ExitCode {
    program::exit(NAME, dispatch(Arguments::parse()))
}

fn dispatch(Arguments { config, command }: Arguments) -> Result<()> {
    if let Some(Command::Child(child)) = command {
        return child.run();
    }
    let config = config.load()?;
    let own: config::Node = config.table()?;
    if let Some(Command::Check) = command {
        return check::report(&own.options());
    }
    isolate(&own.data_dir)?;
    check::require(&own.options())?;
    program::run(NAME, &config, async |config, stop| run(config, &own, stop).await)
}

async fn run(config: &Config, own: &config::Node, stop: CancellationToken) -> Result<()> {
    let data_dir = std::path::absolute(&own.data_dir)?;
    let claim = id::claim(&data_dir, own.name.as_deref())?;
    let events = Log::open(data_dir.join("events")).context("opening the event log")?;
    tokio::spawn(coppice_events_kafka::forward(events.clone(), &config.table()?)?);

    let start = start(config, own, claim.id.clone(), &data_dir, events.clone());
    let Some(started) = stop.run_until_cancelled(start).await else { return Ok(()) };
    let (host, serving) = started?;
    let outcome = host.run(serving.announce_and_wait(&stop)).await;
    tokio::join!(serving.stop(), coppice_events_kafka::flush(&events));
    outcome
}

async fn start(
    config: &Config,
    own: &config::Node,
    id: String,
    data_dir: &Path,
    events: Log,
) -> Result<(Host, Serving)> {
    let member = Member::new(config, Role::Node, id, own.listen).await?;
    id::wait_until_free(&member).await?;
    let around = Surroundings {
        me: member.me.clone(),
        data_dir: data_dir.into(),
        records: member.records.clone(),
        events,
        scheduler: member.peers.scheduler(),
        snapshotd: member.peers.snapshotd(),
        egress: perimeter::egress(config, &member, &own.allow_private, &own.dns_server).await?,
        telemetry: config.table()?,
    };
    let host = Host::start(&own.options(), around).await?;
    let serving = member.serve(host.routes());
    Ok((host, serving))
}
