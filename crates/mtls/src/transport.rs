//! What both ends of a connection agree on.

use std::{io, time::Duration};

use coppice_proto::Role;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

/// The most that HTTP/2 allows, so that streams which nobody reads do not starve the rest.
pub const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
pub const FRAME_BYTES: u32 = 256 << 10;
pub const HANDSHAKE_LIMIT: Duration = Duration::from_secs(15);
/// Pings find a frozen process. They are patient, because a busy one answers late.
pub const PING_INTERVAL: Duration = Duration::from_secs(5);
pub const PING_LIMIT: Duration = Duration::from_secs(25);
/// TCP finds a partition. It can be quick, because the peer's kernel answers whatever the load.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const SILENCE_LIMIT: Duration = Duration::from_secs(5);

/// Layers are few and large. Other streams are many, and each may hold its window in memory.
pub fn stream_window(server: Role) -> u32 {
    if server == Role::Snapshotd { 4 << 20 } else { 1 << 20 }
}

pub fn tune(socket: &TcpStream) -> io::Result<()> {
    let probes = TcpKeepalive::new().with_time(PROBE_INTERVAL * 2).with_interval(PROBE_INTERVAL);
    SockRef::from(socket).set_tcp_keepalive(&probes)?;
    SockRef::from(socket).set_tcp_user_timeout(Some(SILENCE_LIMIT))?;
    socket.set_nodelay(true)
}
