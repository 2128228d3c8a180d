//! `coppice-gateway`.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use coppice_events_kafka::KafkaFeed;
use coppice_gateway::Gateway;
use coppice_gateway_host::{Doors, client_env};
use coppice_node_host::create_private_directory;
use coppice_proto::Role;
use tokio_util::sync::CancellationToken;

use crate::{
    config::{self, Config},
    hosts,
    member::{Member, Serving},
    patience::wait_for,
};

/// In the data directory: what `client.env` holds besides keys.
pub(crate) const ENDPOINTS: &str = "endpoints.env";

pub async fn run(config: &Config, stop: CancellationToken) -> Result<()> {
    let own: config::Gateway = config.table()?;
    let settings = own.settings()?;
    let data_dir = std::path::absolute(&own.data_dir)?;
    create_private_directory(&data_dir)?;
    with_gateway(config, own.listen, stop, async |gateway, serving| {
        let doors = Doors::bind(settings, &data_dir, gateway).await?;
        let mut endpoints = doors.endpoints();
        let e2b_url = endpoints.iter().find(|(name, _)| name == "E2B_API_URL");
        let e2b_url = e2b_url.map(|(_, url)| url.clone()).unwrap_or_default();
        for (name, value) in endpoints.iter_mut().filter(|(name, _)| name.ends_with("_URL")) {
            let told = if name.starts_with("E2B_") { &own.e2b_url } else { &own.url };
            told.iter().for_each(|url| value.clone_from(url));
        }
        client_env::write(&data_dir.join(ENDPOINTS), &endpoints)?;
        serving.announce(&[("url", doors.url()), ("e2b_url", &e2b_url)]).await?;
        doors.serve().await
    })
    .await
    .map(drop)
}

/// Is a gateway of the cluster for as long as `work` runs. `None`: it was asked to stop.
pub(crate) async fn with_gateway(
    config: &Config,
    listen: SocketAddr,
    stop: CancellationToken,
    work: impl AsyncFnOnce(Gateway, &Serving) -> Result<()>,
) -> Result<Option<()>> {
    let events = Arc::new(KafkaFeed::new(&config.table()?)?);
    let start = async {
        let member = Member::new(config, Role::Gateway, hosts::new_id(None), listen).await?;
        let start = || {
            Gateway::start(coppice_gateway::Config {
                records: member.records.clone(),
                peers: member.peers.clone(),
                events: events.clone(),
                me: member.me.clone(),
            })
        };
        let gateway = wait_for("etcd", start).await?;
        anyhow::Ok((member.serve(gateway.internal_routes()), gateway))
    };
    let Some(started) = stop.run_until_cancelled(start).await else { return Ok(None) };
    let (serving, gateway) = started?;
    let outcome = stop.run_until_cancelled(work(gateway.clone(), &serving)).await;
    gateway.stop().await;
    serving.stop().await;
    outcome.transpose()
}
