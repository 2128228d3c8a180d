//! The operator's settings: flags of `coppiced`, and keys of a cluster's `[node]`.

use std::{io, num::NonZeroU32, path::PathBuf};

use bytesize::ByteSize;
use clap::ValueEnum;
use coppice_disk::FrontEnd;
use serde::{Deserialize, Serialize};

#[derive(clap::Args, Clone)]
#[group(id = "node")]
pub struct Options {
    /// The guest kernel, initramfs, base.tar and Firecracker [default: ../assets from this program]
    #[arg(long, env = "COPPICE_ASSETS", global = true)]
    pub assets: Option<PathBuf>,
    #[arg(
        long,
        env = "COPPICE_HYPERVISOR",
        default_value = "auto",
        ignore_case = true,
        global = true
    )]
    pub hypervisor: HypervisorChoice,
    /// How disks reach VMs
    #[arg(long, env = "COPPICE_DISK", default_value = "auto", ignore_case = true, global = true)]
    pub disk: DiskChoice,
    /// How much of the data directory the layer cache may take. What exists only there stays regardless
    #[arg(long, env = "COPPICE_CACHE_SIZE", default_value_t = Self::CACHE_SIZE)]
    pub cache_size: ByteSize,
    /// How much one sandbox may read and write on its disk in a second
    #[arg(long, env = "COPPICE_DISK_BANDWIDTH", default_value_t = Self::DISK_BANDWIDTH)]
    pub disk_bandwidth: ByteSize,
    /// How many requests one sandbox may make of its disk in a second
    #[arg(long, env = "COPPICE_DISK_OPERATIONS", default_value_t = Self::DISK_OPERATIONS)]
    pub disk_operations: NonZeroU32,
    /// The most sandboxes that run at once
    #[arg(long, env = "COPPICE_MAX_SANDBOXES", default_value_t = Self::MAX_SANDBOXES)]
    pub max_sandboxes: u32,
    /// How much memory all VMs together may really use [default: the host's]
    #[arg(long, env = "COPPICE_MEMORY_BUDGET")]
    pub memory_budget: Option<ByteSize>,
    /// How many times that budget the sizes of running sandboxes may add up to
    #[arg(long, env = "COPPICE_OVERCOMMIT", default_value_t = Self::OVERCOMMIT)]
    pub overcommit: NonZeroU32,
    /// Started hypervisors to keep waiting. Demand raises it up to eightfold
    #[arg(long, env = "COPPICE_SPARE_VMS", default_value_t = Self::SPARE_VMS)]
    pub spare_vms: usize,
    /// Restored guests to keep waiting for each of the last four templates used. Demand raises it too
    #[arg(long, env = "COPPICE_WARM_GUESTS", default_value_t = Self::WARM_GUESTS)]
    pub warm_guests: usize,
}

#[derive(Clone, Copy, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HypervisorChoice {
    /// Firecracker if it boots a probe guest, or else QEMU
    // A cluster's node never falls back by itself.
    #[serde(skip)]
    Auto,
    Firecracker,
    /// Software emulation: slower, and no security boundary
    Qemu,
}

#[derive(Clone, Copy, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DiskChoice {
    /// ublk if the kernel has it, or else FUSE
    Auto,
    Ublk,
    Fuse,
}

impl Options {
    pub const CACHE_SIZE: ByteSize = ByteSize::gib(50);
    pub const DISK_BANDWIDTH: ByteSize = ByteSize::gib(1);
    pub const DISK_OPERATIONS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
    pub const MAX_SANDBOXES: u32 = 1000;
    pub const OVERCOMMIT: NonZeroU32 = NonZeroU32::new(32).unwrap();
    pub const SPARE_VMS: usize = 16;
    pub const WARM_GUESTS: usize = 2;

    pub fn assets(&self) -> io::Result<PathBuf> {
        match &self.assets {
            Some(assets) => std::path::absolute(assets),
            None => Ok(std::env::current_exe()?.with_file_name("../assets")),
        }
    }

    pub(crate) fn front_end(&self) -> FrontEnd {
        self.disk.front_end()
    }
}

impl DiskChoice {
    pub(crate) fn front_end(self) -> FrontEnd {
        match self {
            Self::Auto => FrontEnd::best(),
            Self::Ublk => FrontEnd::Ublk,
            Self::Fuse => FrontEnd::Fuse,
        }
    }
}
