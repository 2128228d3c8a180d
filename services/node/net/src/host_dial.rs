//! Connections that the host makes to an address that a user named, such as a registry's.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};

use tokio::net::TcpStream;

use crate::Egress;
use crate::gate::{Gate, refused};
use crate::rules::{Domain, Perimeter};

impl Egress {
    /// Reaches no more than a sandbox could. Anything else is `PermissionDenied`.
    pub async fn dial(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        let gate = Gate::closed(self.0.clone());
        let addresses = match (host.parse::<Ipv4Addr>(), Domain::parse(host)) {
            (Ok(address), _) => vec![address],
            _ if host.eq_ignore_ascii_case("localhost") => vec![Ipv4Addr::LOCALHOST],
            (_, Some(name)) => gate.resolver.addresses(&name).await,
            (_, None) => Vec::new(),
        };
        let mut failure = io::Error::new(io::ErrorKind::NotFound, "it has no IPv4 address");
        for address in addresses {
            let target = Perimeter::on_host(SocketAddrV4::new(address, port));
            if !gate.inside_perimeter(target).await {
                failure = refused();
                continue;
            }
            match TcpStream::connect(target).await {
                Ok(socket) => return socket.set_nodelay(true).map(|()| socket),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}
