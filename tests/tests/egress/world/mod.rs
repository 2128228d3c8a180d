//! Two namespaces joined by a veth: the host, where the test and Coppice run, and "outside".

mod dns;
pub mod packages;
pub mod servers;
mod stand_in;

use std::{
    fs::File,
    net::Ipv4Addr,
    os::fd::{AsFd, AsRawFd},
    process::{self, Command},
    sync::Arc,
};

use clap::Parser;
use coppice_net::{Egress, EgressConfig};
use coppice_proto::v1;
use coppice_tests::Server;
use nix::sched::{CloneFlags, setns, unshare};
pub use stand_in::{StandIn, attach, soon, tun_device};

/// `a.test`, `www.a.test` and `big.test`.
pub const A: Ipv4Addr = Ipv4Addr::new(11, 0, 0, 1);
/// `b.test`.
pub const B: Ipv4Addr = Ipv4Addr::new(11, 0, 0, 2);
/// Both `one.cdn.test` and `two.cdn.test`.
pub const SHARED: Ipv4Addr = Ipv4Addr::new(11, 0, 0, 3);
/// `mirror.test`.
pub const PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 1);
/// `secret.test`.
pub const OTHER_PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 2);
pub const LINK_LOCAL: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 1);
pub const CARRIER_NAT: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 1);
/// `host.test`.
pub const HOST_PUBLIC: Ipv4Addr = Ipv4Addr::new(11, 0, 0, 100);
pub const HOST_PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 100);

pub const ALL: &str = "0.0.0.0/0";

pub struct World {
    pub zone: Arc<dns::Zone>,
    pub site: Arc<servers::Site>,
}

impl World {
    /// Needs a runtime of one thread, which stays in the host's namespace from then on.
    pub fn enter() -> Self {
        let outside = new_namespace();
        let _host = new_namespace();
        let peer = format!("/proc/{}/fd/{}", process::id(), outside.as_raw_fd());
        run(&format!(
            "ip link add wire type veth peer name wire netns {peer}
             ip link set lo up; ip link set wire up
             ip address add {HOST_PUBLIC}/24 dev wire; ip address add {HOST_PRIVATE}/24 dev wire
             ip route add {LINK_LOCAL} dev wire; ip route add {CARRIER_NAT} dev wire"
        ));
        let site = servers::Site::new();
        site.listen();
        inside(&outside, || {
            run(&format!(
                "ip link set wire up
                 for address in {A} {B} {SHARED} {PRIVATE} {OTHER_PRIVATE} {LINK_LOCAL} {CARRIER_NAT}
                 do ip address add $address/24 dev wire; done"
            ));
            site.listen();
        });
        Self { zone: dns::Zone::serve(), site }
    }

    pub fn egress(&self, openings: &[&str]) -> Egress {
        #[derive(Parser)]
        struct Flags {
            #[command(flatten)]
            config: EgressConfig,
        }
        Egress::new(Flags::parse_from([&["egress"], &flags(openings)[..]].concat()).config).unwrap()
    }

    pub fn coppiced(&self, openings: &[&str]) -> Server {
        Server::start(&flags(openings))
    }

    pub fn coppiced_with(&self, more_flags: &[&str]) -> Server {
        Server::start(&[&flags(&[]), more_flags].concat())
    }

    /// A guest under a node of its own that has no openings.
    pub async fn guest(&self, allow: &[&str], deny: &[&str]) -> StandIn {
        StandIn::new(&self.egress(&[]), allow, deny).await
    }
}

fn flags<'a>(openings: &[&'a str]) -> Vec<&'a str> {
    let openings = openings.iter().flat_map(|opening| ["--allow-private", opening]);
    openings.chain(["--dns-server", dns::ADDRESS]).collect()
}

pub fn network(allow: &[&str], deny: &[&str]) -> v1::Network {
    let owned = |list: &[&str]| list.iter().map(|&entry| entry.into()).collect();
    v1::Network { allow_out: owned(allow), deny_out: owned(deny), ..<_>::default() }
}

pub fn inside<T>(namespace: impl AsFd, work: impl FnOnce() -> T) -> T {
    let home = current_namespace();
    setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
    let result = work();
    setns(home, CloneFlags::CLONE_NEWNET).unwrap();
    result
}

fn new_namespace() -> File {
    unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
    current_namespace()
}

fn current_namespace() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

/// Runs a script in the thread's namespace, and returns its output.
pub fn run(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
