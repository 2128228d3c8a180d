//! Runs guests on Firecracker or QEMU. Nothing above this crate knows which.
//!
//! A [`Launcher`] starts jailed hypervisor processes ahead of need. Each [`Vm`] then either boots
//! or loads a snapshot, once, and can be captured any number of times.

mod console;
mod diffs;
mod error;
mod firecracker;
mod hypervisor;
mod jail;
mod kernel;
mod launcher;
mod process;
mod qemu;
mod vm;

use std::fmt;
use std::path::PathBuf;

use bytes::Bytes;
use coppice_proto::internal;

pub use error::{Error, Result};
pub use launcher::Launcher;
pub use vm::Vm;

const PAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Firecracker,
    Qemu,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    pub kind: Kind,
    /// Holds `vmlinux` and `initramfs.cpio`, and for Firecracker `firecracker` and `jailer`.
    pub assets: PathBuf,
    /// On a tmpfs that allows devices and programs.
    pub jails: PathBuf,
    /// The disk server's FUSE mount.
    pub files: PathBuf,
    /// On disk. Takes the diffs that do not fit the budget.
    pub spill: PathBuf,
    /// How much memory all diffs may take together.
    pub capture_budget_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Machine {
    pub cpus: u32,
    pub memory_mib: u32,
    pub volume: internal::Volume,
}

impl Machine {
    fn memory_bytes(&self) -> u64 {
        u64::from(self.memory_mib) << 20
    }
}

#[derive(Debug)]
pub struct Capture {
    /// Sparse files as long as the guest's memory, oldest first. A hole is an unchanged page.
    pub memory_diffs: Vec<PathBuf>,
    pub device_state: Bytes,
}

/// Why a hypervisor process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The guest panicked, rebooted, halted or powered off.
    Guest,
    /// The hypervisor failed or was killed.
    Hypervisor,
}

/// Keeps blocking work off the runtime's threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    use error::Context;
    tokio::task::spawn_blocking(work).await.context("finish blocking work")?
}
