//! `coppice-cluster`.

use std::{
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand, value_parser};
use coppice_gateway_host::{base_template, client_env};
use coppice_mtls::Authority;
use coppice_proto::Role;
use tokio_util::sync::CancellationToken;

use crate::{
    config::{self, Config},
    gateway::{ENDPOINTS, with_gateway},
    patience::{not_yet, wait_for},
    program::{self, ConfigFlag},
};

const NAME: &str = "coppice-cluster";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const PROBE_LIMIT: Duration = Duration::from_secs(5);

/// Sets up a Coppice cluster
#[derive(Parser)]
#[command(name = NAME, version)]
struct Arguments {
    #[command(flatten)]
    config: ConfigFlag,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Makes a CA unless DIRECTORY has one, and a new certificate for each role
    Certs {
        directory: PathBuf,
        /// How long the roles' certificates last
        #[arg(long, default_value_t = 365, value_parser = value_parser!(u32).range(1..=36_500))]
        days: u32,
    },
    /// Makes the first key and imports `base`. Run it beside a gateway. It is safe to repeat
    Init(Init),
    /// Succeeds if the program that serves metrics at ADDRESS is ready
    Health {
        /// [default: telemetry.metrics_address]
        address: Option<SocketAddr>,
    },
    /// Checks the configuration, and that the files it takes values from can be read
    Check,
}

#[derive(Args)]
struct Init {
    /// Where to keep clients' settings and the key [default: client.env in gateway.data_dir]
    #[arg(long, value_name = "FILE")]
    client_env: Option<PathBuf>,
    /// The root filesystem of `base` [default: base.tar in node.assets]
    #[arg(long, value_name = "TAR")]
    base: Option<PathBuf>,
}

pub fn main() -> ExitCode {
    let Arguments { config, command } = Arguments::parse();
    let outcome = match command {
        Command::Certs { directory, days } => certs(&directory, days),
        Command::Init(arguments) => config.load().and_then(|config| {
            program::run(NAME, &config, async |config, stop| init(arguments, config, stop).await)
        }),
        Command::Health { address } => health(address, &config),
        Command::Check => config.load().and_then(|it| it.check()).map(|()| println!("ok")),
    };
    program::exit(NAME, outcome)
}

fn certs(directory: &Path, days: u32) -> Result<()> {
    let authority = Authority::open(directory)?;
    Role::ALL.into_iter().try_for_each(|role| authority.issue(role, DAY * days))?;
    println!("{} has a certificate for each role, good for {days} days.", directory.display());
    println!("Give each machine ca.pem and its own role's two files. Keep ca.key off them all.");
    Ok(())
}

/// No key exists yet to show to a gateway, so for this while it is one itself, with no public door.
async fn init(arguments: Init, config: &Config, stop: CancellationToken) -> Result<()> {
    let own: config::Gateway = config.table()?;
    let file =
        std::path::absolute(arguments.client_env.unwrap_or(own.data_dir.join("client.env")))?;
    let base = match arguments.base {
        Some(tar) => tar,
        None => config.table::<config::Node>()?.options().assets()?.join("base.tar"),
    };
    let endpoints = own.data_dir.join(ENDPOINTS);
    let listen = SocketAddr::new(own.listen.ip(), 0);
    let done = with_gateway(config, listen, stop, async |gateway, _| {
        let what = format!("a gateway to write {}", endpoints.display());
        let text =
            wait_for(&what, async || fs::read_to_string(&endpoints).map_err(not_yet)).await?;
        let variables = text.lines().filter_map(|line| line.split_once('='));
        let variables = variables.map(|(name, value)| (name.into(), value.into())).collect();
        let administrator = client_env::renew(&file, variables, &gateway).await?;
        tracing::info!("waiting for a scheduler, a snapshotd and a node");
        base_template::prepare(gateway.api(administrator), &base, false).await
    });
    done.await?.context("stopped before the end; run it again")?;
    println!("The cluster is ready. Clients' settings are in {}.", file.display());
    Ok(())
}

fn health(address: Option<SocketAddr>, config: &ConfigFlag) -> Result<()> {
    let mut address = match address {
        Some(address) => address,
        None => (config.load()?.table::<coppice_telemetry::Config>()?.metrics_address)
            .context("give an address, or set telemetry.metrics_address")?,
    };
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let mut status_line = [0; 12];
    let asked = TcpStream::connect_timeout(&address, PROBE_LIMIT).and_then(|mut socket| {
        socket.set_read_timeout(Some(PROBE_LIMIT))?;
        socket.write_all(b"GET /healthz HTTP/1.0\r\n\r\n")?;
        socket.read_exact(&mut status_line)
    });
    asked.with_context(|| format!("{address} is not ready"))?;
    ensure!(status_line.ends_with(b" 200"), "{address} is not ready");
    Ok(())
}
