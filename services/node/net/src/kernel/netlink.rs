//! Just enough netlink to send fixed requests and learn whether they worked.

use std::io::{self, Read};

use socket2::{Domain, Socket, Type};

const HEADER_BYTES: usize = 16;
pub const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_APPEND;

/// `header` is the family's own fixed header. Its length is a multiple of four.
pub fn message(kind: u16, flags: i32, header: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    let body = [header, &attributes.concat()].concat();
    let length = (HEADER_BYTES + body.len()) as u32;
    let flags = (flags | libc::NLM_F_REQUEST) as u16;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len() as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

/// Sends `messages` in the thread's namespace. Returns the first error, or else the start of the
/// last reply's body. A request that changes something has no reply unless it fails.
pub fn exchange(protocol: i32, messages: &[u8]) -> io::Result<Vec<u8>> {
    let kind = Type::RAW.nonblocking();
    let mut socket = Socket::new(Domain::from(libc::AF_NETLINK), kind, Some(protocol.into()))?;
    socket.send(messages)?;
    // The kernel has done the work and queued every reply by the time `send` returns.
    let (mut reply, mut body) = ([0; 64], Vec::new());
    loop {
        let length = match socket.read(&mut reply) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(body),
            length => length?,
        };
        let kind = i32::from(u16::from_ne_bytes([reply[4], reply[5]]));
        let rest = reply.get(HEADER_BYTES..length).unwrap_or_default();
        match (kind, rest.first_chunk().copied().map(i32::from_ne_bytes)) {
            (libc::NLMSG_ERROR, Some(code)) => return Err(io::Error::from_raw_os_error(-code)),
            _ => body = rest.to_vec(),
        }
    }
}
