//! What a program needs around a node, whether that is `coppiced` or `coppice-node`.
//!
//! Call [`isolate`] before any thread starts, then [`check::require`], then [`Host::start`].

mod attendance;
pub mod check;
mod child;
mod disk_process;
mod hypervisor;
mod isolation;
mod keeper_process;
mod options;
mod signals;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use coppice_events::Log;
use coppice_net::Egress;
use coppice_node::Node;
use coppice_proto::{Link, internal::Registration};
use coppice_records::Records;
use coppice_telemetry::traced;
use tonic::service::Routes;

use crate::{attendance::Attendance, child::Settings};
pub use crate::{
    child::Child,
    isolation::{create_private_directory, isolate, raise_open_files},
    options::{DiskChoice, HypervisorChoice, Options},
    signals::asked_to_stop,
};

/// The layer cache, in the data directory.
pub const CACHE: &str = "cache";

const LEAST_BUDGET_MIB: u32 = 256;
const LAYER_WINDOW: u32 = 4 << 20;

/// What the node gets from the program.
pub struct Surroundings {
    pub me: Registration,
    pub data_dir: PathBuf,
    pub records: Records,
    pub events: Log,
    pub scheduler: Link,
    pub snapshotd: Link,
    pub egress: Egress,
    pub telemetry: coppice_telemetry::Config,
}

/// A node and its keeper.
pub struct Host {
    node: Node,
    attendance: Attendance,
}

impl Host {
    pub async fn start(options: &Options, around: Surroundings) -> Result<Self> {
        let Surroundings { me, data_dir, records, events, scheduler, snapshotd, egress, telemetry } =
            around;
        let mib = |size: ByteSize| u32::try_from(size.as_u64() >> 20).unwrap_or(u32::MAX);
        let memory_budget_mib = options.memory_budget.map(mib);
        ensure!(
            memory_budget_mib.is_none_or(|mib| mib >= LEAST_BUDGET_MIB),
            "the memory budget must be at least {LEAST_BUDGET_MIB} MiB; give it with a unit"
        );
        forward(snapshotd.clone())?;
        let settings = Settings::new(options, data_dir.clone(), telemetry)?;
        let attendance = Attendance::begin(settings).await?;
        coppice_telemetry::include_child("disk-server", isolation::METRICS_SOCKET.as_ref());
        let keeper = attendance.info().borrow().clone();
        let platform = keeper.platform.unwrap_or_default();
        tracing::info!("running {}", hypervisor::describe(&platform, &keeper.hypervisor_reason));
        let config = coppice_node::Config {
            id: me.id,
            address: me.address,
            records,
            events,
            scheduler,
            snapshotd,
            disk_server: traced(Link::unix(isolation::DISK_SOCKET.into())),
            keeper: traced(Link::unix(isolation::KEEPER_SOCKET.into())),
            keeper_info: attendance.info(),
            scratch: data_dir,
            egress,
            max_sandboxes: options.max_sandboxes,
            memory_budget_mib,
            overcommit: options.overcommit.get(),
            spare_vms: options.spare_vms,
            warm_guests: options.warm_guests,
        };
        let node = Node::start(config).await.map_err(|error| anyhow!("{}", error.message()));
        Ok(Self { node: node.context("starting the node")?, attendance })
    }

    pub fn routes(&self) -> Routes {
        self.node.routes()
    }

    /// Runs until `until` ends, and then pauses every sandbox.
    pub async fn run(mut self, until: impl Future<Output = Result<()>>) -> Result<()> {
        let outcome = tokio::select! {
            outcome = until => outcome,
            error = self.attendance.keep_up() => return Err(error),
        };
        tracing::info!("pausing sandboxes and stopping");
        let left = self.node.stop().await;
        ensure!(
            left.is_empty(),
            "these sandboxes could not be paused, and run on until the next start adopts them: {}",
            left.join(" ")
        );
        outcome.and(self.attendance.end().await)
    }
}

/// The disk server reaches snapshotd through the service, and so needs no certificate.
fn forward(snapshotd: Link) -> Result<()> {
    let connections = isolation::listen(isolation::SNAPSHOTD_SOCKET)?;
    let server = tonic::transport::Server::builder()
        .initial_stream_window_size(LAYER_WINDOW)
        .initial_connection_window_size(LAYER_WINDOW * 16)
        .max_frame_size(LAYER_WINDOW / 4);
    tokio::spawn(server.serve_with_incoming(snapshotd, connections));
    Ok(())
}
