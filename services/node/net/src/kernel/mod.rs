//! Builds a namespace by system calls alone: a fork needs a hundred at once.

mod netlink;
mod netns;
mod redirect;
mod route;
mod tap;

use std::path::Path;
use std::{fs, io};

pub use netns::Netns;
pub use redirect::{Fate, Redirect, Span};
pub use route::leaves_host;
pub use tap::Tap;

use crate::Result;

const TUNING: [(&str, &str); 6] = [
    ("ipv6/conf/default/disable_ipv6", "1"),
    // A restored guest still knows its parent's connections. The wider the range, the rarer a clash.
    ("ipv4/ip_local_port_range", "1024 65535"),
    // "Port unreachable" is how a refused datagram fails fast.
    ("ipv4/icmp_ratelimit", "0"),
    ("ipv4/tcp_slow_start_after_idle", "0"),
    ("ipv4/tcp_rmem", "4096 131072 1048576"),
    ("ipv4/tcp_wmem", "4096 65536 1048576"),
];

/// Blocks, for as long as others hold the kernel's one lock on network configuration.
pub fn create(tap_owner: u32, redirect: &Redirect) -> Result<(Netns, Tap)> {
    Netns::create(|| {
        for (name, value) in TUNING {
            tune(name, value);
        }
        let tap = Tap::create(tap_owner)?;
        redirect.install()?;
        Ok(tap)
    })
}

/// A namespace that `create` made, perhaps in another process.
pub fn open(path: &Path) -> io::Result<(Netns, Tap)> {
    let netns = Netns(fs::File::open(path)?);
    let tap = netns.enter(Tap::find)?;
    Ok((netns, tap))
}

/// Closed sockets would otherwise keep the namespace for minutes, sending FINs to a dead guest.
pub fn abandon(netns: &Netns) {
    let tuned = netns.enter(|| {
        tune("ipv4/tcp_orphan_retries", "1");
        Ok(())
    });
    if let Err(error) = tuned {
        tracing::debug!(%error, "a network namespace may linger");
    }
}

/// Isolation rests on none of these settings, and containers often have a read-only /proc/sys.
fn tune(name: &str, value: &str) {
    if let Err(error) = fs::write(format!("/proc/sys/net/{name}"), value) {
        tracing::debug!(name, %error, "cannot tune a network namespace");
    }
}
