use std::net::{AddrParseError, IpAddr, Ipv4Addr, SocketAddr};
use std::{fs, io};

use crate::{Error, Opening, Result, dns};

/// The operator's part of the network policy, which holds for every sandbox on the node.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct EgressConfig {
    /// Let sandboxes reach a private address, CIDR block or name, with an optional :PORT (repeatable)
    #[arg(long, env = "COPPICE_ALLOW_PRIVATE", value_name = "ENDPOINT", value_delimiter = ',')]
    pub allow_private: Vec<Opening>,

    /// Resolve sandboxes' names at ADDRESS[:PORT] (repeatable) [default: as in /etc/resolv.conf]
    #[arg(
        long,
        env = "COPPICE_DNS_SERVER",
        value_name = "ADDRESS",
        value_delimiter = ',',
        value_parser = name_server
    )]
    pub dns_server: Vec<SocketAddr>,
}

impl EgressConfig {
    pub(crate) fn name_servers(&self) -> Result<Vec<SocketAddr>> {
        if !self.dns_server.is_empty() {
            return Ok(self.dns_server.clone());
        }
        match fs::read_to_string("/etc/resolv.conf") {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::ResolvConf(error)),
            text => Ok(listed_servers(&text.unwrap_or_default())),
        }
    }
}

fn name_server(text: &str) -> std::result::Result<SocketAddr, AddrParseError> {
    text.parse().or_else(|_| Ok((text.parse::<IpAddr>()?, dns::PORT).into()))
}

/// Like the C library, falls back on a server on loopback.
fn listed_servers(resolv_conf: &str) -> Vec<SocketAddr> {
    let listed = resolv_conf.lines().filter_map(|line| line.strip_prefix("nameserver"));
    let servers: Vec<_> =
        listed.filter_map(|rest| name_server(rest.split_whitespace().next()?).ok()).collect();
    if servers.is_empty() { vec![(Ipv4Addr::LOCALHOST, dns::PORT).into()] } else { servers }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_servers_come_from_resolv_conf_or_else_loopback() {
        let text = "# nameserver 10.0.0.1\nsearch a.test\nnameserver\t10.0.0.2 # x\nnameserver ::1";
        assert_eq!(format!("{:?}", listed_servers(text)), "[10.0.0.2:53, [::1]:53]");
        assert_eq!(format!("{:?}", listed_servers("nameserver")), "[127.0.0.1:53]");
    }
}
