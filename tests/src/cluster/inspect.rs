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
        let ready = format!("coppice-{}: ready id=", service.role());
        let rest = log.split_once(&ready).expect("the service is not ready").1;
        rest.split_whitespace().next().expect("an id").into()
    }

    /// The scheduler that leads, once one does.
    pub fn leader(&self) -> Party {
        let leads =
            |it| self.scrape(it).is_ok_and(|page| page.contains("\ncoppice_scheduler_leader 1"));
        let began = Instant::now();
        loop {
            let mut schedulers = [1, 2].map(Party::Scheduler).into_iter();
            if let Some(leader) = schedulers.find(|it| leads(*it)) {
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

    /// What a running party holds on the host now.
    pub fn footprint(&self, party: Party) -> Footprint {
        let daemon = self.daemon(party);
        Footprint::of(daemon.pid(), &daemon.directory().join("data"))
    }

    /// The keys of the objects in the bucket, but for the marker that says whose it is.
    pub fn layers(&self) -> Vec<String> {
        let mut keys = self.network.machine(Party::S3).inside(|| self.s3.keys());
        keys.retain(|key| !key.ends_with("coppice-store"));
        keys
    }

    pub fn etcdctl(&self, arguments: &[&str]) -> String {
        self.network.machine(Party::Etcd).inside(|| self.etcd.ctl(arguments))
    }

    /// A service's page for Prometheus.
    pub fn metrics(&self, service: Party) -> String {
        self.scrape(service).expect("reading metrics")
    }

    fn scrape(&self, service: Party) -> Result<String, String> {
        let url = format!("http://{}:{METRICS_PORT}/metrics", service.ip());
        let mut curl = Command::new("curl");
        curl.args(["-fsS", "--noproxy", "*", "--max-time", "60", &url]);
        self.switch().inside(|| output(&mut curl))
    }
}
