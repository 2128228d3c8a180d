//! Each module has its rows and the way to measure them. A start is timed until a command has
//! completed, so work that a call leaves for the guest's first page faults is counted too.

mod builds;
mod captures;
mod containers;
mod create;
mod data_path;
mod disk;
mod e2b;
mod fork;
mod memory;
mod restore;
mod round_trip;
mod stalls;
mod transfer;

use anyhow::Result;
use clap::ValueEnum;
use coppice_bench::row::Row;
use serde::{Deserialize, Serialize};

use crate::{options::Settings, worker::Bench};

/// In the order of a run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
pub enum Group {
    /// Create on a pool hit
    Create,
    /// Create on a pool miss, pause, resume and rollback
    Restore,
    /// Durable and node-local snapshots
    Captures,
    /// How long a checkpoint stops its guest
    Stalls,
    /// A cached template build
    Builds,
    /// Exec, files and ports, beside the E2B SDK
    Data,
    /// Files, proxy and egress, beside raw TCP
    Transfer,
    /// A command with envd on the host
    RoundTrip,
    /// fio on 64 layers, beside qcow2
    Disk,
    /// Fork to 16
    Fork,
    /// A group rollout, beside Docker
    Containers,
    /// Fork to 100
    LargeFork,
    /// Host memory per idle sandbox
    Density,
    /// Memory that returns to the host
    GiveBack,
}

impl Group {
    pub fn rows(self, settings: &Settings) -> Vec<Row> {
        match self {
            Self::Create => create::rows(),
            Self::Restore => restore::rows(),
            Self::Captures => captures::rows(),
            Self::Stalls => stalls::rows(),
            Self::Builds => builds::rows(),
            Self::Data => data_path::rows(settings),
            Self::Transfer => transfer::rows(settings),
            Self::RoundTrip => round_trip::rows(),
            Self::Disk => disk::rows(),
            Self::Fork => fork::rows(),
            Self::Containers => containers::rows(),
            Self::LargeFork => fork::large_rows(settings),
            Self::Density => memory::density_rows(settings),
            Self::GiveBack => memory::give_back_rows(),
        }
    }

    pub async fn measure(self, bench: &Bench) -> Result<()> {
        match self {
            Self::Create => create::measure(bench).await,
            Self::Restore => restore::measure(bench).await,
            Self::Captures => captures::measure(bench).await,
            Self::Stalls => stalls::measure(bench).await,
            Self::Builds => builds::measure(bench).await,
            Self::Data => data_path::measure(bench).await,
            Self::Transfer => transfer::measure(bench).await,
            Self::RoundTrip => round_trip::measure(bench).await,
            Self::Disk => disk::measure(bench).await,
            Self::Fork => fork::measure(bench).await,
            Self::Containers => containers::measure(bench).await,
            Self::LargeFork => fork::measure_large(bench).await,
            Self::Density => memory::measure_density(bench).await,
            Self::GiveBack => memory::measure_give_back(bench).await,
        }
    }

    /// The server's `--spare-vms`, if not its default.
    pub fn spare_vms(self, settings: &Settings) -> Option<u32> {
        match self {
            // Floor's processes have started too. A trainer's earlier steps grow the pool so far.
            Self::LargeFork => Some(settings.crowd),
            // Pools would count as the sandboxes' memory.
            Self::Density | Self::GiveBack => Some(0),
            _ => None,
        }
    }

    pub fn has_reference_guests(self) -> bool {
        matches!(self, Self::Restore | Self::Stalls | Self::Fork | Self::LargeFork)
    }
}
