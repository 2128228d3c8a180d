//! Names and addresses of machines.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use coppice_proto::ids;
use http::Uri;
use tokio::net::lookup_host;

const NAME_BYTES: usize = 40;

/// The addresses of a URL's host, or of `host:port`. None if it cannot be resolved now.
pub async fn resolve(endpoint: &str) -> Vec<IpAddr> {
    let Ok(uri) = endpoint.parse::<Uri>() else { return Vec::new() };
    let found = lookup_host(format!("{}:0", uri.host().unwrap_or_default())).await;
    found.into_iter().flatten().map(|address| address.ip()).collect()
}

/// The address from which this machine reaches one of `endpoints`. Loopback is the last resort.
pub async fn own_address(endpoints: &[String], listening_on: IpAddr) -> Option<IpAddr> {
    let mut own = Vec::new();
    for endpoint in endpoints {
        own.extend(resolve(endpoint).await.into_iter().filter_map(source_towards));
    }
    own.retain(|address| address.is_ipv4() || listening_on.is_ipv6());
    own.into_iter().min_by_key(IpAddr::is_loopback)
}

/// Connecting a UDP socket only chooses a route, and sends nothing.
fn source_towards(far: IpAddr) -> Option<IpAddr> {
    let any =
        if far.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0)).ok()?;
    socket.connect((far, 1)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// `name`, or else the host's name, with a random suffix.
pub fn new_id(name: Option<&str>) -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let host = host.to_string_lossy();
    let name = name.or(host.split('.').next()).unwrap_or_default();
    let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '-' };
    let name: String = name.chars().map(plain).take(NAME_BYTES).collect();
    format!("{name}-{:.8}", ids::secret()).trim_start_matches('-').to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn urls_and_bare_addresses_both_resolve() {
        for (endpoint, address) in [
            ("https://127.0.0.2:2379/", "127.0.0.2"),
            ("127.0.0.3:9092", "127.0.0.3"),
            ("http://user:password@[::1]", "::1"),
        ] {
            assert_eq!(resolve(endpoint).await, [address.parse::<IpAddr>().unwrap()]);
        }
    }

    #[test]
    fn an_id_is_plain_text_and_new_each_time() {
        let id = new_id(Some("Rack 1/é"));
        assert!(id.starts_with("rack-1---") && id.len() == 17, "{id}");
        assert_ne!(id, new_id(Some("Rack 1/é")));
    }
}
