//! What an operator could find out about a cluster, besides by its API.

use std::{
    process::Command,
    thread,
    time::{Duration, Instant},
};

use coppice_client::Sandbox;
use coppice_test_servers::output;

use super::{Cluster, Party, services::METRICS_PORT};
use crate::{Footprint, PATIENCE};

impl Cluster {
    /// The id under which a service last started.
    pub fn id(&self, service: Party) -> String {
        let log = self.daemon(service).log();
        let rest = log.split_once(": ready id=").expect("the service is not ready").1;
        rest.split_whitespace().next().expect("an id").into()
    }

    /// The scheduler that leads, once one does.
    pub fn leader(&self) -> Party {
        let began = Instant::now();
        loop {
            let record = self.etcdctl(&["get", "--prefix", "coppice/services/leader"]);
            let mut schedulers = [1, 2].map(Party::Scheduler).into_iter();
            if let Some(leader) = schedulers.find(|it| record.contains(&it.address().to_string())) {
                return leader;
            }
            assert!(began.elapsed() < PATIENCE, "no scheduler leads");
            thread::sleep(Duration::from_millis(100));
        }
    }

    /// Where a sandbox runs, or last ran.
    pub async fn node_of(&self, sandbox: &Sandbox) -> Party {
        let id = sandbox.info().await.expect("getting a sandbox").node_id;
        let mut nodes = [1, 2].map(Party::Node).into_iter();
        nodes.find(|&node| self.id(node) == id).unwrap_or_else(|| panic!("no node is {id:?}"))
    }

    /// What a running node holds on the host now.
    pub fn footprint(&self, node: Party) -> Footprint {
        let daemon = self.daemon(node);
        Footprint::of(daemon.pid(), &daemon.directory().join("data"))
    }

    /// The keys of the objects in the bucket.
    pub fn bucket(&self) -> Vec<String> {
        self.network.machine(Party::S3).inside(|| self.s3.keys())
    }

    pub fn etcdctl(&self, arguments: &[&str]) -> String {
        self.network.machine(Party::Etcd).inside(|| self.etcd.ctl(arguments))
    }

    /// A service's page for Prometheus.
    pub fn metrics(&self, service: Party) -> String {
        let url = format!("http://{}:{METRICS_PORT}/metrics", service.ip());
        let mut curl = Command::new("curl");
        curl.args(["-fsS", "--noproxy", "*", "--max-time", "60", &url]);
        self.switch().inside(|| output(&mut curl)).expect("reading metrics")
    }
}
