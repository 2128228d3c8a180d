use std::{io, net::SocketAddr, path::PathBuf};

use bytesize::ByteSize;
use clap::{Parser, Subcommand, ValueEnum};
use coppice_disk::FrontEnd;
use coppice_net::EgressConfig;

/// Runs Coppice on this machine. It needs root.
#[derive(Parser)]
#[command(version)]
pub struct Options {
    /// Where records, snapshots and client.env are kept
    #[arg(long, env = "COPPICE_DATA_DIR", default_value = "/var/lib/coppice", global = true)]
    pub data_dir: PathBuf,
    /// The guest kernel, initramfs, base.tar and Firecracker [default: ../assets from this program]
    #[arg(long, env = "COPPICE_ASSETS", global = true)]
    assets: Option<PathBuf>,
    /// The gRPC API's address. Port 0 picks free ports, for the E2B side too
    #[arg(long, env = "COPPICE_LISTEN", default_value = "127.0.0.1:7700")]
    pub listen: SocketAddr,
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
    disk: DiskChoice,
    /// How much of the data directory the layer cache may take. What exists only there stays regardless
    #[arg(long, env = "COPPICE_CACHE_SIZE", default_value = "50GiB", global = true)]
    pub cache_size: ByteSize,
    /// The most sandboxes that run at once
    #[arg(long, env = "COPPICE_MAX_SANDBOXES", default_value_t = 1000)]
    pub max_sandboxes: u32,
    /// Started hypervisors to keep waiting
    #[arg(long, env = "COPPICE_SPARE_VMS", default_value_t = 16)]
    pub spare_vms: usize,
    /// Restored guests to keep waiting for each of the last four templates used
    #[arg(long, env = "COPPICE_WARM_GUESTS", default_value_t = 2)]
    pub warm_guests: usize,
    #[command(flatten, next_help_heading = "Outbound network")]
    pub egress: EgressConfig,
    #[command(flatten, next_help_heading = "E2B")]
    pub e2b: coppice_gateway_e2b::Config,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Clone, Copy, Subcommand)]
pub enum Command {
    /// Says whether this machine can run sandboxes, and on which hypervisor
    Check,
    #[command(hide = true)]
    DiskServer,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum HypervisorChoice {
    /// Firecracker if it boots a probe guest, or else QEMU
    Auto,
    Firecracker,
    /// Software emulation: slower, and no security boundary
    Qemu,
}

#[derive(Clone, Copy, ValueEnum)]
enum DiskChoice {
    /// ublk if the kernel has it, or else FUSE
    Auto,
    Ublk,
    Fuse,
}

impl Options {
    pub fn assets(&self) -> io::Result<PathBuf> {
        match &self.assets {
            Some(assets) => std::path::absolute(assets),
            None => Ok(std::env::current_exe()?.with_file_name("../assets")),
        }
    }

    pub fn front_end(&self) -> FrontEnd {
        match self.disk {
            DiskChoice::Auto => FrontEnd::best(),
            DiskChoice::Ublk => FrontEnd::Ublk,
            DiskChoice::Fuse => FrontEnd::Fuse,
        }
    }
}
