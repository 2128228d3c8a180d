//! Joins the services, and takes them down in order.

use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_events::Log;
use coppice_gateway::Gateway;
use coppice_gateway_host::{Doors, Settings, base_template, client_env};
use coppice_net::Egress;
use coppice_node_host::{Host, Surroundings, asked_to_stop, create_private_directory};
use coppice_oci::Registries;
use coppice_peers::Peers;
use coppice_proto::{Role, internal::Registration};
use coppice_records::Records;
use coppice_snapshotd::Directory;

use crate::{options::Options, switchboard::Switchboard};

pub async fn run(options: Options) -> Result<()> {
    let data = &options.data_dir;
    let store = data.join("store");
    create_private_directory(&store)?;
    let records = Records::open(&data.join("records.redb"))
        .with_context(|| format!("cannot use the data directory {}", data.display()))?;
    let events = Log::open(data.join("events")).context("opening the event log")?;
    let egress = Egress::new(options.egress.clone())?;
    let me = || Registration { id: "local".into(), address: String::new() };
    let board = Switchboard::default();
    let peers = Peers::new(&records, board.dial()).await?;

    let bucket = Arc::new(Directory::open(&store).context("opening layer storage")?);
    let registries = Registries::new(egress.clone());
    let snapshotd = coppice_snapshotd::start(records.clone(), bucket, registries).await?;
    board.connect(Role::Snapshotd, snapshotd);
    let _snapshotd = coppice_peers::join(&records, Role::Snapshotd, me()).await?;

    let scheduler = coppice_scheduler::start(records.clone(), peers.clone(), me()).await?;
    board.connect(Role::Scheduler, scheduler.routes());

    let around = Surroundings {
        me: me(),
        data_dir: data.clone(),
        records: records.clone(),
        events: events.clone(),
        scheduler: peers.scheduler(),
        snapshotd: peers.snapshotd(),
        egress,
        telemetry: options.telemetry(),
    };
    let host = Host::start(&options.node, around).await?;
    board.connect(Role::Node, host.routes());

    let stop = asked_to_stop()?;
    let serving = async {
        let config = coppice_gateway::Config { records, peers, events: Arc::new(events), me: me() };
        let gateway = Gateway::start(config).await?;
        board.connect(Role::Gateway, gateway.internal_routes());
        let outcome = tokio::select! {
            outcome = open_doors(&options, gateway.clone()) => outcome,
            () = stop => Ok(()),
        };
        // Leases must not age while no heartbeat can arrive.
        gateway.stop().await;
        outcome
    };
    let outcome = host.run(serving).await;
    scheduler.stop().await;
    outcome
}

async fn open_doors(options: &Options, gateway: Gateway) -> Result<()> {
    let tls = options.tls_cert.clone().zip(options.tls_key.clone());
    let mut settings = Settings { listen: options.listen, tls, e2b: options.e2b.clone() };
    if options.listen.port() == 0 {
        settings.e2b.use_free_ports();
    }
    let doors = Doors::bind(settings, &options.data_dir, gateway.clone()).await?;
    let env_file = options.data_dir.join("client.env");
    let administrator = client_env::renew(&env_file, doors.endpoints(), &gateway).await?;
    let base = options.node.assets()?.join("base.tar");
    base_template::prepare(gateway.api(administrator), &base, options.node.warm_guests > 0).await?;

    if let Some(address) = coppice_telemetry::serve(&options.telemetry()).await? {
        tracing::info!("serving metrics at http://{address}/metrics");
    }
    tracing::info!("serving {}; clients' settings are in {}", doors.url(), env_file.display());
    println!("coppiced: ready");
    doors.serve().await
}
