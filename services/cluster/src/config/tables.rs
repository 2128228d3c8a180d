//! The tables that no library brings.

use std::{
    fmt::Display,
    net::{AddrParseError, IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use coppice_gateway_e2b::Domain;
use coppice_gateway_host::Settings;
use coppice_net::Opening;
use coppice_node_host::{DiskChoice, HypervisorChoice, Options};
use serde::{Deserialize, Deserializer, de::Error};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cluster {
    pub certificates: PathBuf,
    pub advertise: Option<Host>,
}

impl Default for Cluster {
    fn default() -> Self {
        Self { certificates: "/etc/coppice/certs".into(), advertise: None }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gateway {
    pub listen: SocketAddr,
    api_listen: SocketAddr,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    e2b_listen: SocketAddr,
    e2b_tls_listen: SocketAddr,
    e2b_domain: Parsed<Domain>,
    e2b_tls_cert: Option<PathBuf>,
    e2b_tls_key: Option<PathBuf>,
    pub url: Option<String>,
    pub e2b_url: Option<String>,
    pub data_dir: PathBuf,
}

impl Default for Gateway {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::UNSPECIFIED, 7710).into(),
            api_listen: (Ipv4Addr::LOCALHOST, 7700).into(),
            tls_cert: None,
            tls_key: None,
            e2b_listen: (Ipv4Addr::LOCALHOST, 7701).into(),
            e2b_tls_listen: (Ipv4Addr::LOCALHOST, 7743).into(),
            e2b_domain: Parsed("coppice.localhost".parse().expect("a domain")),
            e2b_tls_cert: None,
            e2b_tls_key: None,
            url: None,
            e2b_url: None,
            data_dir: "/var/lib/coppice/gateway".into(),
        }
    }
}

impl Gateway {
    pub fn settings(&self) -> Result<Settings> {
        for (tls, cert, key) in [
            ("tls", &self.tls_cert, &self.tls_key),
            ("e2b_tls", &self.e2b_tls_cert, &self.e2b_tls_key),
        ] {
            let paired = cert.is_some() == key.is_some();
            ensure!(paired, "set both `gateway.{tls}_cert` and `gateway.{tls}_key`, or neither");
        }
        Ok(Settings {
            listen: self.api_listen,
            tls: self.tls_cert.clone().zip(self.tls_key.clone()),
            e2b: coppice_gateway_e2b::Config {
                e2b_listen: self.e2b_listen,
                e2b_tls_listen: self.e2b_tls_listen,
                e2b_domain: self.e2b_domain.0.clone(),
                e2b_tls_cert: self.e2b_tls_cert.clone(),
                e2b_tls_key: self.e2b_tls_key.clone(),
            },
        })
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scheduler {
    pub listen: SocketAddr,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self { listen: (Ipv4Addr::UNSPECIFIED, 7711).into() }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Snapshotd {
    pub listen: SocketAddr,
    pub directory: Option<PathBuf>,
    pub allow_private: Vec<Parsed<Opening>>,
    pub dns_server: Vec<Parsed<NameServer>>,
}

impl Default for Snapshotd {
    fn default() -> Self {
        let listen = (Ipv4Addr::UNSPECIFIED, 7712).into();
        Self { listen, directory: None, allow_private: Vec::new(), dns_server: Vec::new() }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Node {
    pub listen: SocketAddr,
    pub data_dir: PathBuf,
    pub name: Option<String>,
    assets: Option<PathBuf>,
    hypervisor: HypervisorChoice,
    disk: DiskChoice,
    cache_size: Parsed<ByteSize>,
    disk_bandwidth: Parsed<ByteSize>,
    disk_operations: std::num::NonZeroU32,
    max_sandboxes: u32,
    spare_vms: usize,
    warm_guests: usize,
    memory_budget: Option<Parsed<ByteSize>>,
    overcommit: std::num::NonZeroU32,
    pub allow_private: Vec<Parsed<Opening>>,
    pub dns_server: Vec<Parsed<NameServer>>,
}

impl Default for Node {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::UNSPECIFIED, 7713).into(),
            data_dir: "/var/lib/coppice/node".into(),
            name: None,
            assets: None,
            hypervisor: HypervisorChoice::Firecracker,
            disk: DiskChoice::Auto,
            cache_size: Parsed(Options::CACHE_SIZE),
            disk_bandwidth: Parsed(Options::DISK_BANDWIDTH),
            disk_operations: Options::DISK_OPERATIONS,
            max_sandboxes: Options::MAX_SANDBOXES,
            spare_vms: Options::SPARE_VMS,
            warm_guests: Options::WARM_GUESTS,
            memory_budget: None,
            overcommit: Options::OVERCOMMIT,
            allow_private: Vec::new(),
            dns_server: Vec::new(),
        }
    }
}

impl Node {
    pub fn options(&self) -> Options {
        let Self { hypervisor, disk, max_sandboxes, spare_vms, warm_guests, overcommit, .. } =
            *self;
        let memory_budget = self.memory_budget.as_ref().map(|size| size.0);
        let (assets, cache_size) = (self.assets.clone(), self.cache_size.0);
        Options {
            assets,
            hypervisor,
            disk,
            cache_size,
            disk_bandwidth: self.disk_bandwidth.0,
            disk_operations: self.disk_operations,
            max_sandboxes,
            spare_vms,
            warm_guests,
            memory_budget,
            overcommit,
        }
    }
}

/// Text that is read as a flag's value would be.
pub struct Parsed<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        String::deserialize(source)?.trim().parse().map(Self).map_err(D::Error::custom)
    }
}

pub struct NameServer(pub SocketAddr);

impl FromStr for NameServer {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, AddrParseError> {
        text.parse().or_else(|_| Ok((text.parse::<IpAddr>()?, 53).into())).map(Self)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Host(pub String);

impl TryFrom<String> for Host {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let in_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        let valid = match text.parse::<IpAddr>() {
            Ok(address) => !address.is_unspecified(),
            Err(_) => !text.is_empty() && text.bytes().all(in_name),
        };
        valid.then_some(Self(text)).ok_or("expected a host name or an address, without a port")
    }
}
