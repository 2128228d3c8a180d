//! Every process but the nodes and ghz, on loopback. They end with this one.

use std::{
    env, fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{self, Command},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_proto::{
    Link,
    v1::{
        CreateBatchRequest, CreateRequest, EventKind, WatchEventsRequest,
        events_client::EventsClient, fork_result, sandboxes_client::SandboxesClient,
    },
};
use coppice_test_servers::{
    Daemon, Etcd, Kafka, LOOPBACK, Scratch, chosen_path, free_address, output,
};
use http::{HeaderValue, Request};
use tokio::{sync::watch, time::timeout};
use tonic::{
    body::Body,
    transport::{Certificate, ClientTlsConfig, Endpoint},
};
use tower::ServiceExt;

use crate::bare;

/// The name in the certificate that both doors show.
pub const DOOR_NAME: &str = "gateway.coppice.internal";
const BATCH: u32 = 1000;

pub struct Cluster {
    pub gateway: SocketAddr,
    pub bare: SocketAddr,
    pub api_key: String,
    services: Vec<(String, Daemon)>,
    etcd: Etcd,
    kafka: Kafka,
    scratch: Scratch,
}

impl Cluster {
    pub fn start() -> Result<Self> {
        let (etcd, kafka, scratch) = (Etcd::start(), Kafka::start(), Scratch::new("scale"));
        let [gateway, bare, middle, back] = [(); 4].map(|()| free_address(LOOPBACK));
        let (api_key, services) = Default::default();
        let mut cluster = Self { gateway, bare, api_key, services, etcd, kafka, scratch };
        run(cluster.program("cluster")?.arg("certs").arg(cluster.certificates()))?;
        fs::write(cluster.directory().join("coppice.toml"), cluster.settings())?;
        for name in ["scheduler", "snapshotd", "gateway"] {
            cluster.spawn(name, &mut cluster.program(name)?);
        }
        for place in ["back", "middle", "front"] {
            let mut command = Command::new(env::current_exe()?);
            command.args(["bare", place]).arg(cluster.certificates()).arg(cluster.etcd.url());
            command.args([bare, middle, back].map(|address| address.to_string()));
            cluster.spawn(&format!("bare-{place}"), &mut command);
        }
        Ok(cluster)
    }

    /// Makes the key and the template. It needs a node.
    pub fn init(&mut self) -> Result<()> {
        run(self.program("cluster")?.args(["init", "--base", "/dev/null"]))?;
        let text = fs::read_to_string(self.directory().join("gateway/client.env"))?;
        let key = text.lines().find_map(|line| line.strip_prefix("COPPICE_API_KEY="));
        self.api_key = key.context("client.env has no key")?.into();
        Ok(())
    }

    pub fn directory(&self) -> &Path {
        self.scratch.path()
    }

    pub fn certificates(&self) -> PathBuf {
        self.directory().join("certificates")
    }

    pub fn etcd_config(&self) -> coppice_records_etcd::Config {
        coppice_records_etcd::Config { endpoints: vec![self.etcd.url()], ..Default::default() }
    }

    pub fn kafka_config(&self) -> coppice_events_kafka::Config {
        coppice_events_kafka::Config { brokers: vec![self.kafka.address()], ..Default::default() }
    }

    /// By name.
    pub fn pids(&self) -> impl Iterator<Item = (&str, u32)> {
        let others =
            [("etcd", self.etcd.pid()), ("kafka", self.kafka.pid()), ("nodes", process::id())];
        self.services.iter().map(|(name, daemon)| (name.as_str(), daemon.pid())).chain(others)
    }

    pub async fn create(&self, count: u32) -> Result<()> {
        let mut sandboxes = SandboxesClient::new(self.api()?);
        for done in (0..count).step_by(BATCH as usize) {
            let create = Some(CreateRequest::default());
            let batch = CreateBatchRequest { create, count: BATCH.min(count - done) };
            let mut results = sandboxes.create_batch(batch).await?.into_inner();
            while let Some(born) = results.message().await? {
                let made = matches!(born.result, Some(fork_result::Result::Sandbox(_)));
                ensure!(made, "filling the cluster: {born:?}");
            }
        }
        Ok(())
    }

    /// Watches events through the gateway, from now on.
    pub async fn count_creations(&self) -> Result<Creations> {
        let mut events = EventsClient::new(self.api()?);
        let mut events = events.watch(WatchEventsRequest::default()).await?.into_inner();
        let (count, counted) = watch::channel(0);
        tokio::spawn(async move {
            while let Ok(Some(event)) = events.message().await {
                count.send_modify(|count| *count += u32::from(event.kind() == EventKind::Created));
            }
        });
        Ok(Creations(counted))
    }

    fn api(&self) -> Result<Link> {
        let ca = Certificate::from_pem(fs::read(self.certificates().join("ca.pem"))?);
        let tls = ClientTlsConfig::new().ca_certificate(ca).domain_name(DOOR_NAME);
        let door = Endpoint::from_shared(format!("https://{}", self.gateway))?.tls_config(tls)?;
        let bearer = HeaderValue::try_from(format!("Bearer {}", self.api_key))?;
        Ok(Link::new(door.connect_lazy().map_request(move |mut request: Request<Body>| {
            request.headers_mut().insert("authorization", bearer.clone());
            request
        })))
    }

    fn settings(&self) -> String {
        let (directory, certificates) = (self.directory(), self.certificates());
        format!(
            r#"
            cluster.certificates = {certificates:?}
            etcd.endpoints = ["{etcd}"]
            kafka.brokers = ["{kafka}"]
            telemetry.metrics_address = "127.0.0.1:0"
            scheduler.listen = "127.0.0.1:0"
            snapshotd = {{ listen = "127.0.0.1:0", directory = {layers:?} }}

            [gateway]
            listen = "127.0.0.1:0"
            api_listen = "{api}"
            e2b_listen = "127.0.0.1:0"
            e2b_tls_listen = "127.0.0.1:0"
            tls_cert = {certificate:?}
            tls_key = {key:?}
            data_dir = {data:?}
            "#,
            etcd = self.etcd.url(),
            kafka = self.kafka.address(),
            layers = directory.join("layers"),
            api = self.gateway,
            certificate = certificates.join("gateway.pem"),
            key = certificates.join("gateway.key"),
            data = directory.join("gateway"),
        )
    }

    fn program(&self, name: &str) -> Result<Command> {
        let path =
            chosen_path("COPPICE_PROGRAMS", "target/release").join(format!("coppice-{name}"));
        ensure!(path.exists(), "{} is missing; run `make build-cluster`", path.display());
        let mut command = Command::new(path);
        command.env("COPPICE_CONFIG", self.directory().join("coppice.toml"));
        Ok(command)
    }

    fn spawn(&mut self, name: &str, command: &mut Command) {
        let mut daemon = Daemon::new(name);
        daemon.spawn(command);
        daemon.wait_until(|daemon| daemon.log().contains(bare::READY));
        self.services.push((name.into(), daemon));
    }
}

pub struct Creations(watch::Receiver<u32>);

impl Creations {
    /// A figure counts only if Kafka kept up with it.
    pub async fn reach(mut self, count: u32) -> Result<()> {
        let all = timeout(Duration::from_secs(30), self.0.wait_for(|seen| *seen >= count));
        let arrived = matches!(all.await, Ok(Ok(_)));
        ensure!(arrived, "only {} of {count} events came through Kafka", *self.0.borrow());
        Ok(())
    }
}

pub fn run(command: &mut Command) -> Result<String> {
    output(command).map_err(|error| anyhow!("{}: {error}", command.get_program().display()))
}
