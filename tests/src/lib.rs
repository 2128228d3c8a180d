//! The harness of the end-to-end tests, which run real `coppiced` processes and real VMs.
//!
//! ```no_run
//! use coppice_tests::{SandboxExt, sandbox};
//!
//! # async fn a_child_has_its_parents_files() {
//! let parent = sandbox().await;
//! parent.sh("echo hello > note").await;
//! for child in parent.children(2).await {
//!     assert_eq!(child.sh("cat note").await, "hello");
//! }
//! # }
//! ```
//!
//! Most tests share one server, each as a [`tenant`] of its own, and what they create is deleted
//! when they end. A test that restarts or inspects a server starts its own [`Server`], or
//! its own [`Cluster`].
//! `docs/testing.md` lists the variables that choose the programs and the hypervisor.

mod checks;
pub mod cluster;
mod footprint;
#[cfg(test)]
mod guarantees;
mod guest;
pub mod image;
mod log;
pub mod paths;
pub mod registry;
mod server;
mod shared;
mod tenant;
mod watchdog;

pub use checks::{PATIENCE, assert_fails, eventually};
pub use cluster::{Cluster, Party};
pub use footprint::{Footprint, Process};
pub use guest::{Memory, SandboxExt};
pub use image::TestImage;
pub use registry::Registry;
pub use server::Server;
pub use shared::Shared;
pub use tenant::{Tenant, TestSandbox, sandbox, tenant};
