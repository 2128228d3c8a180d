//! E2B's HTTP protocols, translated onto the native API.
//!
//! One pair of listeners serves three things, which `route` tells apart: the `control` plane, the
//! API of E2B's guest agent (`envd`), and the `proxy` into guest ports. None of them keeps state
//! about a sandbox or decides anything about its life.

mod config;
mod control;
mod drain;
mod envd;
mod error;
mod front;
mod proxy;
mod route;
mod server;
mod tls;
mod wire;

use std::time::Duration;

pub use config::{Config, Domain};
pub use server::{BindError, Server};

/// For room, before a 429. SDKs give up on a request after a minute.
const MAX_WAIT: Duration = Duration::from_secs(30);

/// Property tests try the same cases in every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        rng_seed,
        cases: 1000,
        failure_persistence: None,
        ..<_>::default()
    }
}
