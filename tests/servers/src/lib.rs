//! Real etcd, Apache Kafka and MinIO servers for tests. `scripts/assets/servers` fetches them.
//!
//! Each listens on free ports in the network namespace of the thread that starts it, keeps its
//! ports and data across [`Daemon::kill`] and `start_again`, shows the end of its log if the test
//! fails, and is gone with its files however the test ends. Starting blocks until it serves.

mod daemon;
mod etcd;
mod kafka;
mod s3;
mod scratch;
mod tls;

use std::{
    env,
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
};

pub use daemon::{Daemon, free_address, output};
pub use etcd::Etcd;
pub use kafka::Kafka;
pub use s3::S3;
pub use scratch::Scratch;
pub use tls::Tls;

/// The login of every server that asks for one. To S3 they are the access key and its secret.
pub const USER: &str = "coppice";
pub const PASSWORD: &str = "a-secret-of-the-tests";

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Whether a server insists on TLS and a login.
#[derive(Clone, Copy, PartialEq)]
pub enum Security {
    Plain,
    Secure,
}

/// The checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("tests/ lies in the checkout")
}

/// The path in `variable`. A relative one starts at the checkout, since cargo runs tests elsewhere.
pub fn chosen_path(variable: &str, default: &str) -> PathBuf {
    root().join(env::var_os(variable).unwrap_or_else(|| default.into()))
}

fn program(name: &str) -> PathBuf {
    let path = root().join("target/servers/bin").join(name);
    assert!(path.exists(), "{} is missing: run scripts/assets/servers", path.display());
    path
}
