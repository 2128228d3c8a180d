//! All that differs between the hypervisors.

use std::time::Duration;

use async_trait::async_trait;

use crate::diffs::Diff;
use crate::jail::Jail;
use crate::process::Process;
use crate::{Machine, Result};

/// How long a process may take to start and answer on a host that is badly overloaded.
pub const START_DEADLINE: Duration = Duration::from_secs(120);

/// The jail holds the machine's files before `boot` or `load` is called. A hypervisor's methods may
/// be cancelled, and later calls still get their own answers.
#[async_trait]
pub trait Hypervisor: Send + Sync {
    fn process(&mut self) -> &mut Process;

    /// Starts the kernel, without waiting for it.
    async fn boot(&mut self, jail: &Jail, machine: &Machine, arguments: &str) -> Result<()>;

    /// Maps `jail::MEMORY` privately, loads `jail::STATE` and lets the guest run.
    async fn load(&mut self, machine: &Machine) -> Result<()>;

    async fn pause(&mut self) -> Result<()>;

    async fn resume(&mut self) -> Result<()>;

    /// Writes device state to `jail::STATE`, and to `diff` the pages changed since the last call
    /// that succeeded. So the diff of a failed call can be thrown away.
    async fn save(&mut self, diff: &Diff) -> Result<()>;

    /// As `save`, but writes every page and syncs the file. The next `save` misses nothing.
    async fn save_full(&mut self, file: &Diff) -> Result<()>;

    /// Whether a process that exited successfully did so for its guest. Cancel-safe.
    async fn ended_by_guest(&mut self) -> bool;
}

pub fn guest_mac() -> String {
    coppice_proto::guest::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":")
}
