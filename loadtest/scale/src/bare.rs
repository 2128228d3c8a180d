//! The reference: a create's three calls, between as many processes, each with mTLS, and one plain
//! etcd write. The messages are as large as the real ones, and nothing is checked or kept.

use std::{fs, future::pending, net::SocketAddr, path::PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};
use coppice_mtls::Identity;
use coppice_proto::{
    Link, OrInternal, PUBLIC_DESCRIPTORS, Role, ids,
    internal::{
        AdmitRequest, FromSnapshot, Grant, LaunchRequest, node_client::NodeClient,
        scheduler_client::SchedulerClient,
    },
    v1::{CreateRequest, ForkResult, Sandbox, fork_result},
};
use prost::Message;
use tokio::net::TcpListener;
use tonic::transport::{self, Certificate, Server, ServerTlsConfig, server::TcpIncoming};

use crate::{rpc, sandbox};

pub const READY: &str = ": ready";

#[derive(Args)]
pub struct Hop {
    place: Place,
    certificates: PathBuf,
    etcd: String,
    front: SocketAddr,
    middle: SocketAddr,
    back: SocketAddr,
}

#[derive(Clone, Copy, ValueEnum)]
enum Place {
    Front,
    Middle,
    Back,
}

impl Hop {
    pub async fn serve(self) -> Result<()> {
        let (role, address, service) = match self.place {
            Place::Front => return self.serve_front().await,
            Place::Middle => (Role::Scheduler, self.middle, rpc::method(grant)),
            Place::Back => {
                let etcd = etcd_client::Client::connect([&self.etcd], None).await?.kv_client();
                (Role::Node, self.back, rpc::method(move |launch| write(etcd.clone(), launch)))
            }
        };
        let identity = Identity::load(&self.certificates, role)?;
        identity.serve(listen(address).await?, service, pending::<()>()).await;
        Ok(())
    }

    async fn serve_front(self) -> Result<()> {
        let identity = Identity::load(&self.certificates, Role::Gateway)?;
        let middle = identity.link(Role::Scheduler, &self.middle.to_string());
        let back = identity.link(Role::Node, &self.back.to_string());
        let record = sandbox::template("default".into(), "base".into(), "bare".into());
        let source = FromSnapshot { record: Some(record), ..FromSnapshot::default() };
        let create = move |request| create(middle.clone(), back.clone(), source.clone(), request);
        let reflection = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(PUBLIC_DESCRIPTORS)
            .build_v1alpha()?;
        let service = rpc::route([
            ("/Create", rpc::method(create)),
            ("v1alpha.ServerReflection/ServerReflectionInfo", Link::new(reflection)),
        ]);

        let read = |name| fs::read(self.certificates.join(name));
        let tls = ServerTlsConfig::new()
            .identity(transport::Identity::from_pem(read("gateway.pem")?, read("gateway.key")?))
            .client_ca_root(Certificate::from_pem(read("ca.pem")?));
        let incoming = TcpIncoming::from(listen(self.front).await?).with_nodelay(Some(true));
        Ok(Server::builder().tls_config(tls)?.serve_with_incoming(service, incoming).await?)
    }
}

async fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).await?;
    println!("{address}{READY}");
    Ok(listener)
}

async fn create(
    middle: Link,
    back: Link,
    source: FromSnapshot,
    request: CreateRequest,
) -> tonic::Result<Vec<Sandbox>> {
    let admit = AdmitRequest { count: 1, ..AdmitRequest::default() };
    let grant = SchedulerClient::new(middle).admit(admit).await?.into_inner().message().await?;
    let launch = LaunchRequest {
        grant,
        source: Some(source),
        sandbox_ids: vec![ids::random()],
        options: request.options,
        ..LaunchRequest::default()
    };
    let born = NodeClient::new(back).launch(launch).await?.into_inner().message().await?;
    match born.and_then(|born| born.result) {
        Some(fork_result::Result::Sandbox(sandbox)) => Ok(vec![sandbox]),
        _ => Err("no sandbox").or_internal("launching"),
    }
}

async fn grant(_: AdmitRequest) -> tonic::Result<Vec<Grant>> {
    Ok(vec![Grant { id: ids::random(), node_id: "bare".into(), count: 1, ..Grant::default() }])
}

async fn write(
    mut etcd: etcd_client::KvClient,
    launch: LaunchRequest,
) -> tonic::Result<Vec<ForkResult>> {
    let id = launch.sandbox_ids.concat();
    let record = sandbox::record(&id, "bare", &launch);
    etcd.put(format!("bare/{id}"), record.encode_to_vec(), None).await.or_internal("writing")?;
    Ok(vec![ForkResult { index: 0, result: record.sandbox.map(fork_result::Result::Sandbox) }])
}
