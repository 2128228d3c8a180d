use std::{env, fs, panic, sync::OnceLock};

use coppice_client::Client;

use crate::{Cluster, Server, log::Log};

/// What most tests use, through [`crate::tenant`]: a `coppiced`, or a cluster if `COPPICE_SHARED`
/// says so. Its pools are small, so that both their hits and their misses are tested.
pub enum Shared {
    Coppiced(Server),
    Cluster(Box<Cluster>),
}

impl Shared {
    pub(crate) fn get() -> &'static Self {
        static SHARED: OnceLock<Option<Shared>> = OnceLock::new();
        let start = || match env::var("COPPICE_SHARED").as_deref().unwrap_or("coppiced") {
            "coppiced" => Self::Coppiced(
                Server::start(&["--spare-vms", "2", "--warm-guests", "1"]).unwatched(),
            ),
            "cluster" => Self::Cluster(Cluster::with_pools().unwatched().into()),
            other => panic!("COPPICE_SHARED is {other}, and must be coppiced or cluster"),
        };
        let shared = SHARED.get_or_init(|| panic::catch_unwind(start).ok());
        shared.as_ref().expect("the shared server did not start: see the first failure")
    }

    /// A client with the administrator's key of tenant `default`.
    pub async fn client(&self) -> Client {
        match self {
            Self::Coppiced(server) => server.client().await,
            Self::Cluster(cluster) => cluster.client().await,
        }
    }

    pub fn url(&self) -> String {
        match self {
            Self::Coppiced(server) => server.url(),
            Self::Cluster(cluster) => cluster.url(),
        }
    }

    /// What its `client.env` holds, for the environment of a client program.
    pub fn variables(&self) -> Vec<(String, String)> {
        match self {
            Self::Coppiced(server) => server.variables(),
            Self::Cluster(cluster) => cluster.variables(),
        }
    }

    pub fn nodes(&self) -> usize {
        match self {
            Self::Coppiced(_) => 1,
            Self::Cluster(_) => 2,
        }
    }

    /// All that its processes have logged.
    pub fn log(&self) -> String {
        self.log_from_now().whole()
    }

    /// All that its record store holds, for a search.
    pub fn records(&self) -> String {
        match self {
            Self::Coppiced(server) => {
                let file = fs::read(server.data_dir().join("records.redb")).expect("the records");
                String::from_utf8_lossy(&file).into()
            }
            Self::Cluster(cluster) => cluster.etcdctl(&["get", "--prefix", ""]),
        }
    }

    pub(crate) fn log_from_now(&self) -> Log {
        match self {
            Self::Coppiced(server) => server.log_from_now(),
            Self::Cluster(cluster) => cluster.log_from_now(),
        }
    }
}
