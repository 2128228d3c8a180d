//! What can happen to a party. Each call returns when it has happened.

use std::fs;

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{Cluster, Party};

impl Cluster {
    /// Sends SIGKILL. A node's VMs go on.
    pub fn kill(&mut self, party: Party) {
        self.daemon_mut(party).kill();
    }

    /// Sends a service SIGTERM, and expects a clean exit.
    pub fn stop(&mut self, service: Party) {
        self.daemon_mut(service).stop();
    }

    /// After [`Self::kill`] or [`Self::stop`]. Its address stays, and so clients stay good.
    pub fn start_again(&mut self, party: Party) {
        let machine = self.network.machine(party).clone();
        match party {
            Party::Etcd => machine.inside(|| self.etcd.start_again()),
            Party::Kafka => machine.inside(|| self.kafka.start_again()),
            Party::S3 => machine.inside(|| self.s3.start_again()),
            service => {
                self.spawn(service);
                self.wait_for(service);
            }
        }
    }

    pub fn restart(&mut self, service: Party) {
        self.stop(service);
        self.start_again(service);
    }

    /// Kills all its processes, as a loss of power does.
    pub fn crash(&mut self, party: Party) {
        let processes = self.footprint(party).processes;
        self.kill(party);
        for process in processes.iter().filter(|process| process.is_running()) {
            let _ = kill(Pid::from_raw(process.pid as i32), Signal::SIGKILL);
        }
    }

    /// Crashes it and takes its disk away. A node that starts again is a new node.
    pub fn wipe(&mut self, party: Party) {
        self.crash(party);
        // Moved and not removed, since its children may still be writing there.
        let directory = self.daemon(party).directory();
        let lost = directory.join(format!("lost-{:08x}", rand::random::<u32>()));
        fs::rename(directory.join("data"), lost).expect("this party has no disk");
    }

    /// Drops every packet between it and the other parties. Clients still reach a gateway.
    pub fn partition(&self, party: Party) {
        self.network.unplug(party);
    }

    pub fn heal(&self, party: Party) {
        self.network.plug(party);
    }
}
