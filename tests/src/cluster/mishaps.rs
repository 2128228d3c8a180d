//! The finer controls that overlapping faults need. None of these waits for a service.

use std::process::Command;

use coppice_test_servers::{S3, output};

use super::{Cluster, Namespace, Party};

impl Cluster {
    /// Drops every packet between two parties, by sending it to a machine that does not exist.
    pub fn cut(&self, one: Party, other: Party) {
        self.both_ways(one, other, "neigh replace IP dev wire lladdr 02:00:00:00:00:ff");
    }

    pub fn mend(&self, one: Party, other: Party) {
        self.both_ways(one, other, "neigh flush to IP dev wire nud all");
    }

    /// As [`Self::start_again`], but without waiting for a service or for Kafka.
    pub fn start_in_background(&mut self, party: Party) {
        match party {
            Party::Etcd | Party::S3 => self.start_again(party),
            Party::Kafka => self.machine(party).clone().inside(|| self.kafka.start_in_background()),
            service => self.spawn(service),
        }
    }

    pub fn is_ready(&self, service: Party) -> bool {
        self.daemon(service).log().contains(&format!("coppice-{}: ready ", service.role()))
    }

    pub fn is_running(&mut self, party: Party) -> bool {
        self.daemon_mut(party).is_running()
    }

    /// From its next start on, every service has this variable.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.overrides.push((name.into(), value.into()));
    }

    pub fn machine(&self, party: Party) -> &Namespace {
        self.network.machine(party)
    }

    /// It can be reached from inside its [`Self::machine`].
    pub fn s3(&self) -> &S3 {
        &self.s3
    }

    fn both_ways(&self, one: Party, other: Party, arguments: &str) {
        for (from, to) in [(one, other), (other, one)] {
            let arguments = arguments.replace("IP", &to.ip().to_string());
            let run = || output(Command::new("ip").args(arguments.split(' ')));
            self.machine(from).inside(run).unwrap_or_else(|error| panic!("{arguments}: {error}"));
        }
    }
}
