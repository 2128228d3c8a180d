//! Creates per second through a real gateway, scheduler, etcd and Kafka to simulated nodes, beside a
//! bare chain of the same calls. `docs/load-tests.md` gives the method.

mod bare;
mod cluster;
mod ghz;
mod node;
mod report;
mod rpc;
mod sandbox;

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand, value_parser};
use coppice_test_servers::root;
use futures::{StreamExt, TryStreamExt, stream};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Runtime;

use crate::{cluster::Cluster, node::Node, report::Report};

/// With more, a small machine's etcd answers too late.
const STARTS_AT_ONCE: usize = 4;

/// Measures creates per second through the cluster's services, with simulated nodes
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u32).range(1..))]
    nodes: u32,
    /// How many sandboxes the second round begins with
    #[arg(long, default_value_t = 100_000)]
    alive: u32,
    /// Of each row
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Calls in flight
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..))]
    concurrency: u32,
    /// Where to write the figures [default: target/scale.json]
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(subcommand)]
    part: Option<Part>,
}

#[derive(Subcommand)]
enum Part {
    /// One process of the bare chain
    #[command(hide = true)]
    Bare(bare::Hop),
}

fn main() -> Result<()> {
    let options = Options::parse();
    let runtime = Runtime::new()?;
    if let Some(Part::Bare(hop)) = options.part {
        return runtime.block_on(hop.serve());
    }
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    eprintln!("Starting etcd, Kafka, the services and {} nodes", options.nodes);
    let mut cluster = Cluster::start()?;
    let measured = measure(&options, &mut cluster, &runtime);
    runtime.shutdown_background();
    let path = options.json.unwrap_or_else(|| root().join("target/scale.json"));
    fs::write(&path, measured?.json()).with_context(|| format!("writing {}", path.display()))
}

fn measure(options: &Options, cluster: &mut Cluster, runtime: &Runtime) -> Result<Report> {
    let starts = (0..options.nodes).map(|number| Node::start(number, cluster));
    let nodes: Vec<_> =
        runtime.block_on(stream::iter(starts).buffered(STARTS_AT_ONCE).try_collect())?;
    let alive = || nodes.iter().map(|node| node.running()).sum::<u32>();
    cluster.init()?;
    let events = runtime.block_on(cluster.count_creations())?;
    let before = alive();

    let mut report = Report::begin(options.nodes, options.concurrency);
    for door in [&cluster.bare, &cluster.gateway] {
        ghz::creates(cluster, door, options.concurrency, options.duration / 10)?;
    }
    for wanted in [0, options.alive] {
        runtime.block_on(cluster.create(wanted.saturating_sub(alive())))?;
        let run = |door| ghz::creates(cluster, door, options.concurrency, options.duration);
        let (bare, first) = (run(&cluster.bare)?, alive());
        let real = run(&cluster.gateway)?;
        ensure!(alive() - first == real.calls, "the nodes and ghz counted different creates");
        report.add(first, bare, real);
    }
    runtime.block_on(events.reach(alive() - before))?;
    Ok(report)
}
