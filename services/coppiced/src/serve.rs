//! Joins the services, and takes them down in order.

use std::{
    future::pending,
    io::{IsTerminal, stderr},
    net::{Ipv4Addr, SocketAddr},
};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_gateway::Gateway;
use coppice_net::Egress;
use coppice_node::Node;
use coppice_oci::Registries;
use coppice_proto::Link;
use coppice_records::Records;
use tokio::{
    net::{TcpListener, UnixListener},
    signal::unix::{SignalKind, signal},
};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;

use crate::{
    base_template, client_env, disk_process::DiskProcess, host, hypervisor, options::Options,
};

const NODE_ID: &str = "local";
const LAYER_WINDOW: u32 = 4 << 20;

pub async fn run(options: Options) -> Result<()> {
    let data = &options.data_dir;
    host::create_private_directory(data)?;
    let records = Records::open(&data.join("records.redb"))
        .with_context(|| format!("cannot use the data directory {}", data.display()))?;
    let listener = TcpListener::bind(options.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", options.listen))?;

    let scheduler = coppice_scheduler::start();
    let egress = Egress::new(options.egress.clone())?;
    let snapshotd = start_snapshotd(&options, records.clone(), &egress)?;
    let mut disk_process = DiskProcess::start(&options).await?;
    let node =
        start_node(&options, records.clone(), scheduler.clone(), snapshotd.clone(), egress).await?;
    let nodes = [(NODE_ID.into(), node.link())].into();
    let gateway = Gateway::new(coppice_gateway::Config { records, scheduler, snapshotd, nodes });
    gateway.tend_builds().await.map_err(|error| anyhow!("ending builds: {}", error.message()))?;

    let outcome = tokio::select! {
        outcome = open_doors(&options, gateway, listener) => outcome,
        outcome = asked_to_stop() => outcome,
        error = disk_process.died() => return Err(error),
    };
    tracing::info!("pausing sandboxes and stopping");
    let lost = node.stop().await;
    let stopped = disk_process.stop().await;
    ensure!(
        lost.is_empty(),
        "these sandboxes could not be paused, and are lost: {}",
        lost.join(" ")
    );
    outcome.and(stopped)
}

/// It also listens on a socket, for the disk server.
fn start_snapshotd(options: &Options, records: Records, egress: &Egress) -> Result<Link> {
    let store = options.data_dir.join("store");
    host::create_private_directory(&store)?;
    let routes = coppice_snapshotd::start(records, &store, Registries::new(egress.clone()))
        .context("opening layer storage")?;
    let connections = UnixListenerStream::new(UnixListener::bind(host::SNAPSHOTD_SOCKET)?);
    let mut server = Server::builder()
        .initial_stream_window_size(LAYER_WINDOW)
        .initial_connection_window_size(LAYER_WINDOW * 16)
        .max_frame_size(LAYER_WINDOW / 4);
    tokio::spawn(server.add_routes(routes.clone()).serve_with_incoming(connections));
    Ok(Link::new(routes))
}

async fn start_node(
    options: &Options,
    records: Records,
    scheduler: Link,
    snapshotd: Link,
    egress: Egress,
) -> Result<Node> {
    let hypervisor = hypervisor::choose(options, &options.data_dir, &egress).await?;
    tracing::info!("running {hypervisor}");
    let config = coppice_node::Config {
        id: NODE_ID.into(),
        records,
        scheduler,
        snapshotd,
        disk_server: Link::unix(host::DISK_SOCKET.into()),
        files: host::FILES.into(),
        scratch: options.data_dir.clone(),
        disk_front_end: options.front_end().to_string(),
        hypervisor,
        egress,
        max_sandboxes: options.max_sandboxes,
        spare_vms: options.spare_vms,
        warm_guests: options.warm_guests,
    };
    Node::start(config).await.map_err(|error| anyhow!("starting the node: {}", error.message()))
}

async fn open_doors(options: &Options, gateway: Gateway, listener: TcpListener) -> Result<()> {
    let mut e2b_config = options.e2b.clone();
    if options.listen.port() == 0 {
        e2b_config.use_free_ports();
    }
    let e2b =
        coppice_gateway_e2b::Server::bind(e2b_config, &options.data_dir, gateway.clone()).await?;

    let (env_file, url) = (options.data_dir.join("client.env"), url(listener.local_addr()?));
    let key = client_env::api_key(&env_file, &gateway).await?;
    let own = [("COPPICE_URL".into(), url.clone()), ("COPPICE_API_KEY".into(), key.clone())];
    client_env::write(&env_file, &[own.into(), e2b.client_env(&key)].concat())?;
    base_template::prepare(
        gateway.api(gateway.authenticate(&key).await?),
        &options.assets()?,
        options.warm_guests > 0,
    )
    .await?;

    tracing::info!("serving {url}; clients' settings are in {}", env_file.display());
    println!("coppiced: ready");
    tokio::select! {
        outcome = gateway.serve(listener) => outcome.map_err(|error| anyhow!(error)),
        _ = e2b.run(pending()) => Err(anyhow!("the E2B side stopped")),
    }
}

fn url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}

async fn asked_to_stop() -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        // Under nohup there is no terminal to lose.
        _ = hang_up.recv(), if stderr().is_terminal() => Ok(()),
    }
}
