//! A whole cluster on this machine: real etcd, Kafka and S3 servers, and
//! Coppice's own programs, each in a network namespace of its own.
//!
//! ```no_run
//! use coppice_tests::{Cluster, Party, SandboxExt};
//!
//! # async fn a_sandbox_outlives_the_scheduler() {
//! let mut cluster = Cluster::start();
//! let sandbox = cluster.client().await.create("base").await.unwrap();
//! cluster.kill(cluster.leader());
//! sandbox.sh("true").await;
//! # }
//! ```

mod door;
mod faults;
mod inspect;
mod mishaps;
mod network;
mod party;
mod seed;
mod services;
mod stored;

use std::{collections::BTreeMap, path::PathBuf};

use coppice_client::{Client, ClientEnv};
use coppice_test_servers::{
    Daemon, Etcd, Kafka, S3, Scratch,
    Security::{self, Plain, Secure},
};
pub use door::Door;
use network::Network;
pub use network::{Namespace, SWITCH};
pub use party::Party;
use seed::Seed;

use crate::{log::Log, watchdog::Watchdog};

/// A failed test shows the end of every party's log.
pub struct Cluster {
    watchdog: Option<Watchdog>,
    services: BTreeMap<Party, Daemon>,
    etcd: Etcd,
    kafka: Kafka,
    s3: S3,
    /// In front of both gateways: gRPC, E2B's API, and that over TLS.
    doors: [Door; 3],
    /// In front of each gateway's gRPC API.
    side_doors: BTreeMap<Party, Door>,
    network: Network,
    overrides: Vec<(String, String)>,
    scratch: Scratch,
}

impl Cluster {
    /// Starts one with `base` ready and no pools.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// `settings` are such as `("node.max_sandboxes", "3")`.
    pub fn start_with(settings: &[(&str, &str)]) -> Self {
        Self::start_from(Some(&Seed::get()), Plain, settings)
    }

    /// Only this one's Kafka wants TLS and a login, which cost the JVM seconds.
    pub fn with_secure_kafka() -> Self {
        Self::start_from(Some(&Seed::get()), Secure, &[])
    }

    /// Small pools, so that both their hits and their misses are tested.
    pub fn with_pools() -> Self {
        Self::start_with(&[("node.spare_vms", "2"), ("node.warm_guests", "1")])
    }

    /// For one that outlives any single test's deadline.
    pub fn unwatched(mut self) -> Self {
        self.watchdog = None;
        self
    }

    fn start_from(seed: Option<&Seed>, kafka: Security, settings: &[(&str, &str)]) -> Self {
        use Party as P;
        let network = Network::new();
        let data = |server| seed.map(|seed| seed.data_of(server));
        let on = |party| network.machine(party);
        let etcd = on(P::Etcd).inside(|| Etcd::start_on(P::Etcd.ip(), Secure, data(P::Etcd)));
        let s3 = on(P::S3).inside(|| S3::start_on(P::S3.ip(), Secure, data(P::S3)));
        let kafka = on(P::Kafka).inside(|| Kafka::start_on(P::Kafka.ip(), kafka));

        let gateways = P::GATEWAYS.map(|gateway| on(gateway).clone());
        let doors = [(); 3].map(|()| Door::open(gateways.to_vec(), None));
        let side_door = |gateway| Door::open(vec![on(gateway).clone()], Some(doors[0].address));
        let side_doors = P::GATEWAYS.map(|gateway| (gateway, side_door(gateway))).into();
        let variable = |key: &str| format!("COPPICE_{}", key.replace('.', "__").to_uppercase());
        let mut cluster = Self {
            watchdog: None,
            services: P::services().map(|it| (it, Daemon::new(&it.to_string()))).collect(),
            etcd,
            kafka,
            s3,
            doors,
            side_doors,
            network,
            overrides: settings.iter().map(|&(key, value)| (variable(key), value.into())).collect(),
            scratch: Scratch::new("cluster"),
        };
        cluster.watchdog = Some(Watchdog::only_for_hangs(cluster.log_from_now()));
        cluster.configure();
        P::services().for_each(|service| cluster.spawn(service));
        P::services().for_each(|service| cluster.wait_for(service));
        if let Some(seed) = seed {
            seed.copy_key(&cluster.client_env_path());
        }
        cluster.init();
        cluster
    }

    /// A client with the administrator's key of tenant `default`. Its connections go to either
    /// gateway, as through a load balancer.
    pub async fn client(&self) -> Client {
        self.connect(&self.doors[0]).await
    }

    /// The same, of this gateway alone.
    pub async fn client_of(&self, gateway: Party) -> Client {
        self.connect(&self.side_doors[&gateway]).await
    }

    pub fn url(&self) -> String {
        self.doors[0].url()
    }

    /// What its `client.env` holds, for the environment of a client program.
    pub fn variables(&self) -> Vec<(String, String)> {
        self.client_env().variables().to_vec()
    }

    /// A namespace from which every party's address can be reached.
    pub fn switch(&self) -> &Namespace {
        &self.network.switch
    }

    /// A loopback address that leads to a service's port for other services.
    pub fn door_to(&self, service: Party) -> Door {
        Door::open(vec![self.switch().clone()], Some(service.address()))
    }

    pub fn kafka(&self) -> &Kafka {
        &self.kafka
    }

    /// A party's process, directory and log.
    pub fn daemon(&self, party: Party) -> &Daemon {
        match party {
            Party::Etcd => &self.etcd,
            Party::Kafka => &self.kafka,
            Party::S3 => &self.s3,
            service => &self.services[&service],
        }
    }

    fn daemon_mut(&mut self, party: Party) -> &mut Daemon {
        match party {
            Party::Etcd => &mut self.etcd,
            Party::Kafka => &mut self.kafka,
            Party::S3 => &mut self.s3,
            service => self.services.get_mut(&service).expect("no such party"),
        }
    }

    pub(crate) fn log_from_now(&self) -> Log {
        Log::from_now(self.services.iter().map(|(name, it)| (name.to_string(), it.log_path())))
    }

    async fn connect(&self, door: &Door) -> Client {
        let api_key = self.client_env().settings().expect("client.env").api_key;
        Client::connect(&door.url(), &api_key).await.expect("connecting to the cluster")
    }

    fn client_env(&self) -> ClientEnv {
        ClientEnv::read(&self.client_env_path()).expect("client.env")
    }

    fn client_env_path(&self) -> PathBuf {
        self.scratch.path().join("client.env")
    }
}
