//! A sandbox's network: a namespace with one tap, and the only way out of it.
//!
//! The namespace has no link to the host. Whatever the guest sends is delivered to sockets that
//! this process made inside it, and this process decides whether to dial the destination. So a
//! fault here closes the network, and the host's firewall and routes are never touched.

mod config;
mod dns;
mod egress;
mod error;
#[cfg(test)]
mod fuzz;
mod gate;
mod host_dial;
mod kernel;
mod namespace;
mod relay;
mod rules;

pub use config::EgressConfig;
pub use egress::Egress;
pub use error::{Error, Result};
pub use namespace::Namespace;
pub use rules::{Opening, Policy, RuleError};
