//! Resets the TCP connections whose other end stayed behind in an earlier life.
//!
//! envd's own go the same way as any process's. Their calls end with them, so their readers stop
//! holding commands back.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr},
};

use coppice_proto::guest::{ENVD_PORT, GUEST_ADDRESS};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

/// The older of the two listing requests, which covers IPv4 and IPv6 in one pass.
const TCPDIAG_GETSOCK: u16 = 18;
const SOCK_DESTROY: u16 = 21;
const HEADER_BYTES: usize = 16;
const ID_BYTES: usize = 48;
/// Established, both FIN waits, close wait, last ack and closing. One still being opened has no
/// state at its other end yet, and may well succeed.
const STATES: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8 | 1 << 9 | 1 << 11;

struct Connection {
    family: u8,
    /// The kernel's `inet_diag_sockid`: two ports, two addresses, an interface and a cookie.
    id: [u8; ID_BYTES],
}

/// Spares the connection to envd from `caller`, and those that stay inside the guest.
pub fn reset_outside(caller: Option<SocketAddr>) -> io::Result<()> {
    let protocol = SockProtocol::NetlinkSockDiag;
    let kernel = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
    let kernel = File::from(kernel);
    for connection in list(&kernel)? {
        let (local, remote) = (connection.end(0), connection.end(1));
        let outside = local.ip() == GUEST_ADDRESS && remote.ip() != GUEST_ADDRESS;
        if outside && !(local.port() == ENVD_PORT && Some(remote) == caller) {
            destroy(&kernel, &connection)?;
        }
    }
    Ok(())
}

impl Connection {
    fn end(&self, index: usize) -> SocketAddr {
        let port = u16::from_be_bytes(array(&self.id, 2 * index));
        let at = 4 + 16 * index;
        let address = match i32::from(self.family) {
            libc::AF_INET => IpAddr::from(array::<4>(&self.id, at)),
            _ => IpAddr::from(array::<16>(&self.id, at)).to_canonical(),
        };
        SocketAddr::new(address, port)
    }
}

fn list(kernel: &File) -> io::Result<Vec<Connection>> {
    let request = [&[0; 4 + ID_BYTES][..], &STATES.to_ne_bytes(), &[0; 4]].concat();
    let mut connections = Vec::new();
    exchange(kernel, TCPDIAG_GETSOCK, libc::NLM_F_DUMP, &request, |reply| {
        connections.push(Connection { family: reply[0], id: array(reply, 4) });
    })?;
    Ok(connections)
}

fn destroy(kernel: &File, connection: &Connection) -> io::Result<()> {
    let head = [connection.family, libc::IPPROTO_TCP as u8, 0, 0];
    let request = [&head[..], &STATES.to_ne_bytes(), &connection.id].concat();
    match exchange(kernel, SOCK_DESTROY, libc::NLM_F_ACK, &request, |_| {}) {
        // It has closed since it was listed.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => Ok(()),
        result => result,
    }
}

/// Sends one netlink request, and gives `each` the replies before the closing one.
fn exchange(
    mut kernel: &File,
    kind: u16,
    flags: i32,
    body: &[u8],
    mut each: impl FnMut(&[u8]),
) -> io::Result<()> {
    let length = ((HEADER_BYTES + body.len()) as u32).to_ne_bytes();
    let flags = ((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes();
    kernel.write_all(&[&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], body].concat())?;
    // The kernel fills at most a page, or as much as the last read had room for.
    let mut buffer = [0; 4096];
    loop {
        let received = kernel.read(&mut buffer)?;
        let mut messages = &buffer[..received];
        while !messages.is_empty() {
            let length = u32::from_ne_bytes(array(messages, 0)) as usize;
            let body = &messages[HEADER_BYTES..length];
            if let libc::NLMSG_DONE | libc::NLMSG_ERROR =
                u16::from_ne_bytes(array(messages, 4)).into()
            {
                let code = i32::from_ne_bytes(array(body, 0));
                return if code < 0 { Err(io::Error::from_raw_os_error(-code)) } else { Ok(()) };
            }
            each(body);
            messages = messages.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}
