//! What may be reached, as plain data: the operator's perimeter, and a sandbox's policy inside it.

mod domain;
mod perimeter;
mod policy;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

pub use domain::Domain;
use ipnet::IpNet;
pub use perimeter::{Opening, Perimeter};
pub use policy::{Claim, Policy};

#[derive(Debug, thiserror::Error)]
pub enum RuleError {
    #[error("{list} has {count} entries, and the limit is {}", policy::MAX_ENTRIES)]
    TooMany { list: &'static str, count: usize },
    #[error("{list} entry {entry:?} is not an address, a CIDR block, a domain or *.domain")]
    Entry { list: &'static str, entry: String },
    #[error("expected an IPv4 address, a CIDR block or a name, then optionally :PORT")]
    Opening,
}

fn parse_block(text: &str) -> Option<IpNet> {
    let block = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    Some(block.ok()?.trunc())
}
