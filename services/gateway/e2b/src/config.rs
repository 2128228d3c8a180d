//! The operator's settings.

use std::{net::SocketAddr, path::PathBuf, str::FromStr};

const HTTPS_PORT: u16 = 443;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "e2b")]
pub struct Config {
    /// Where the E2B API and the proxy into sandboxes serve plain HTTP
    #[arg(long, env = "COPPICE_E2B_LISTEN", default_value = "127.0.0.1:7701")]
    pub e2b_listen: SocketAddr,

    /// Where they serve TLS
    #[arg(long, env = "COPPICE_E2B_TLS_LISTEN", default_value = "127.0.0.1:7743")]
    pub e2b_tls_listen: SocketAddr,

    /// Sandbox ports appear as <port>-<id>.<domain>. Add `:port` if clients reach TLS on another
    /// port than it listens on
    #[arg(long, env = "COPPICE_E2B_DOMAIN", default_value = "coppice.localhost")]
    pub e2b_domain: Domain,

    /// A PEM certificate chain for *.<domain>. Without one, a local CA is made
    #[arg(long, env = "COPPICE_E2B_TLS_CERT", requires = "e2b_tls_key")]
    pub e2b_tls_cert: Option<PathBuf>,

    /// That certificate's PEM private key
    #[arg(long, env = "COPPICE_E2B_TLS_KEY", requires = "e2b_tls_cert")]
    pub e2b_tls_key: Option<PathBuf>,
}

impl Config {
    /// Lets the kernel choose both ports.
    pub fn use_free_ports(&mut self) {
        self.e2b_listen.set_port(0);
        self.e2b_tls_listen.set_port(0);
    }
}

/// A host name, and the port on which clients reach it.
#[derive(Clone, Debug)]
pub struct Domain {
    pub(crate) name: String,
    port: Option<u16>,
}

impl Domain {
    /// What SDKs put after `https://<port>-<id>.`
    pub(crate) fn advertised(&self, listening_on: u16) -> String {
        match self.port.unwrap_or(listening_on) {
            HTTPS_PORT => self.name.clone(),
            port => format!("{}:{port}", self.name),
        }
    }
}

impl FromStr for Domain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, port) =
            text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
        let is_label = |label: &str| {
            (1..64).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        // TLS clients refuse a wildcard directly under a top-level name.
        if !name.contains('.') || !name.split('.').all(is_label) {
            return Err("expected a host name of two labels or more, like e2b.example.com".into());
        }
        let port = port.map(str::parse).transpose().map_err(|_| "expected a port after `:`")?;
        Ok(Self { name: name.to_ascii_lowercase(), port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advertised_domain_has_a_port_unless_it_is_443() {
        let advertised = |text: &str, port| text.parse::<Domain>().unwrap().advertised(port);
        assert_eq!(advertised("A.test", 7743), "a.test:7743");
        assert_eq!(advertised("a.test", 443), "a.test");
        assert_eq!(advertised("a.test:443", 7743), "a.test");
    }

    #[test]
    fn what_cannot_carry_a_wildcard_is_no_domain() {
        for text in ["", "localhost", "a..test", "../x.test", "https://a.test", "a.test:x"] {
            assert!(text.parse::<Domain>().is_err(), "{text}");
        }
    }
}
