//! Calls between the services of a cluster. There is no plaintext mode.
//!
//! A certificate names a role and no host. A client checks that its server has the role that it
//! meant to call, and a server lets each role make only the calls that `access` lists.

mod access;
mod authority;
mod client;
mod credentials;
mod error;
mod files;
mod identity;
mod server;
mod transport;

pub use authority::Authority;
pub use error::Error;
pub use identity::Identity;
