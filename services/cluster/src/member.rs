//! What all four services have: a certificate, the records, their peers and an address.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::{Context, Result};
use coppice_mtls::Identity;
use coppice_peers::Peers;
use coppice_proto::{Link, Role, internal::Registration};
use coppice_records::Records;
use coppice_telemetry::{ServerLayer, traced};
use tokio::{net::TcpListener, task::JoinHandle};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::service::Routes;
use tower::Layer;

use crate::{
    config::{self, Config},
    hosts,
    patience::{not_yet, wait_for},
};

pub struct Member {
    pub me: Registration,
    pub records: Records,
    pub peers: Peers,
    role: Role,
    identity: Identity,
    listener: TcpListener,
    telemetry: coppice_telemetry::Config,
}

impl Member {
    /// Listens, and waits for etcd. Calls wait in the socket's queue until `serve`.
    pub async fn new(config: &Config, role: Role, id: String, listen: SocketAddr) -> Result<Self> {
        let cluster: config::Cluster = config.table()?;
        let etcd: coppice_records_etcd::Config = config.table()?;
        let identity = Identity::load(&cluster.certificates, role)?;
        let listener = TcpListener::bind(listen).await;
        let listener = listener.with_context(|| format!("cannot listen on {listen}"))?;
        let records = wait_for("etcd", || coppice_records_etcd::connect(&etcd)).await?;

        let host = match cluster.advertise {
            Some(host) => host.0,
            None if !listen.ip().is_unspecified() => listen.ip().to_string(),
            None => {
                let own = async || {
                    let own = hosts::own_address(&etcd.endpoints, listen.ip()).await;
                    own.ok_or_else(|| not_yet("no route leads to etcd; set cluster.advertise"))
                };
                wait_for("this machine's address", own).await?.to_string()
            }
        };
        let port = listener.local_addr()?.port();
        let address = match host.parse::<IpAddr>() {
            Ok(address) => SocketAddr::new(address, port).to_string(),
            Err(_) => format!("{host}:{port}"),
        };

        let caller = identity.clone();
        let dial =
            Arc::new(move |role, peer: &Registration| traced(caller.link(role, &peer.address)));
        let peers = wait_for("etcd", || Peers::new(&records, dial.clone())).await?;
        let (me, telemetry) = (Registration { id, address }, config.table()?);
        Ok(Self { me, records, peers, role, identity, listener, telemetry })
    }

    pub fn serve(self, routes: Routes) -> Serving {
        let Self { me, role, identity, listener, telemetry, .. } = self;
        let (service, stop) = (ServerLayer.layer(routes.prepare()), CancellationToken::new());
        let serving = identity.serve(listener, Link::new(service), stop.clone().cancelled_owned());
        Serving { me, role, telemetry, task: tokio::spawn(serving), stop: stop.drop_guard() }
    }
}

pub struct Serving {
    me: Registration,
    role: Role,
    telemetry: coppice_telemetry::Config,
    task: JoinHandle<()>,
    stop: DropGuard,
}

impl Serving {
    /// Starts to answer health checks, and prints the line that says so.
    pub async fn announce(&self, more: &[(&str, &str)]) -> Result<()> {
        let metrics = coppice_telemetry::serve(&self.telemetry).await?.map(|it| it.to_string());
        let own = [("id", self.me.id.as_str()), ("address", &self.me.address)];
        let fields = own.into_iter().chain(more.iter().copied());
        let fields = fields.chain(metrics.as_deref().map(|address| ("metrics", address)));
        let fields: Vec<_> = fields.map(|(name, value)| format!("{name}={value}")).collect();
        tracing::info!(id = self.me.id, address = self.me.address, "ready");
        println!("coppice-{}: ready {}", self.role.name(), fields.join(" "));
        Ok(())
    }

    pub async fn announce_and_wait(&self, stop: &CancellationToken) -> Result<()> {
        self.announce(&[]).await?;
        stop.cancelled().await;
        Ok(())
    }

    /// Gives calls in flight a moment to finish.
    pub async fn stop(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}
