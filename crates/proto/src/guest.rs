//! What node and guest agree on. It is the same in every sandbox, so a restored guest needs no
//! new configuration.

use std::net::Ipv4Addr;

pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 21);
/// The guest's gateway and name server, and the only address that envd answers.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 22);
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
pub const GUEST_MAC: [u8; 6] = [0x02, 0xfc, 0, 0, 0, 0x21];
pub const HOST_MAC: [u8; 6] = [0x02, 0xfc, 0, 0, 0, 0x22];
pub const TAP_NAME: &str = "tap0";
pub const ENVD_PORT: u16 = 49983;

/// On the kernel's command line, makes envd leave the disk's programs alone and serve `Unpack`.
pub const BUILDER_ARGUMENT: &str = "coppice.builder";
/// The line that envd prints on the console once it listens.
pub const READY_LINE: &str = "envd: ready";

/// A command's `PATH`, unless its template sets one.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
