//! A switch and its machines, each a network namespace. Only descriptors hold them, so they vanish
//! with the last process.

use std::{
    collections::BTreeMap,
    fs::File,
    os::fd::AsRawFd,
    process::{self, Command},
    sync::Arc,
};

use coppice_test_servers::output;
use nix::sched::{CloneFlags, setns, unshare};

use super::Party;

/// Where services reach a server that the test starts inside [`super::Cluster::switch`].
pub const SWITCH: &str = "10.77.0.1";

#[derive(Clone)]
pub struct Namespace(Arc<File>);

impl Namespace {
    fn new() -> Self {
        let _home = ReturnTo(Self::current());
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
        Self::current()
    }

    fn current() -> Self {
        Self(Arc::new(File::open("/proc/thread-self/ns/net").expect("opening the namespace")))
    }

    /// The sockets, threads and processes that `work` makes stay in this namespace.
    pub fn inside<T>(&self, work: impl FnOnce() -> T) -> T {
        let _home = ReturnTo(Self::current());
        self.enter();
        work()
    }

    fn enter(&self) {
        setns(&*self.0, CloneFlags::CLONE_NEWNET).expect("entering a namespace");
    }

    fn run(&self, script: &str) {
        let ran = self.inside(|| output(Command::new("sh").args(["-ec", script])));
        ran.unwrap_or_else(|error| panic!("{script}\n{error}"));
    }
}

struct ReturnTo(Namespace);

impl Drop for ReturnTo {
    fn drop(&mut self) {
        self.0.enter();
    }
}

pub(super) struct Network {
    pub(super) switch: Namespace,
    machines: BTreeMap<Party, Namespace>,
}

impl Network {
    pub(super) fn new() -> Self {
        let switch = Namespace::new();
        switch.run(&format!(
            "ip link add switch address 02:00:00:00:00:01 up type bridge
             ip address add {SWITCH}/24 dev switch; ip link set lo up"
        ));
        let connect = |party: Party| {
            let machine = Namespace::new();
            let path = format!("/proc/{}/fd/{}", process::id(), machine.0.as_raw_fd());
            switch.run(&format!(
                "ip link add {party} master switch up type veth peer name wire netns {path}"
            ));
            let ip = party.ip();
            machine.run(&format!(
                "ip address add {ip}/24 dev wire; ip link set wire up; ip link set lo up"
            ));
            (party, machine)
        };
        let machines = Party::ALL.map(connect).into();
        Self { switch, machines }
    }

    pub(super) fn machine(&self, party: Party) -> &Namespace {
        &self.machines[&party]
    }

    /// Its link stays up, so packets vanish and nobody is told.
    pub(super) fn unplug(&self, party: Party) {
        self.switch.run(&format!("ip link set {party} nomaster"));
    }

    pub(super) fn plug(&self, party: Party) {
        self.switch.run(&format!("ip link set {party} master switch"));
    }
}
