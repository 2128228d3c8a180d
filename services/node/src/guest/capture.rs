//! From a VM to a manifest. Pause, snapshot and fork all begin here.

use std::time::Instant;

use coppice_proto::{OrInternal, internal::Manifest};
use tonic::Result;

use super::{Guest, Purpose};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Depth {
    Everything,
    DiskOnly,
}

impl Depth {
    pub fn disk_only_if(disk_only: bool) -> Self {
        if disk_only { Self::DiskOnly } else { Self::Everything }
    }
}

#[derive(Default)]
pub struct Captured {
    /// What was asked for.
    pub manifest: Manifest,
    /// All the layers that the guest now stands on, which its record must name.
    pub head: Manifest,
    pub added_memory_bytes: u64,
    pub added_disk_bytes: u64,
}

impl Guest {
    /// The guest runs on, whether or not this succeeds.
    pub async fn capture(&mut self, depth: Depth) -> Result<Captured> {
        let captured = self.stop_and_capture(depth).await;
        let resumed = self.run_on(depth).await;
        captured.and_then(|captured| resumed.map(|()| captured))
    }

    /// Whatever this returns, follow it with `run_on` or `destroy`.
    #[tracing::instrument(target = "phase", name = "capture", skip_all)]
    pub async fn stop_and_capture(&mut self, depth: Depth) -> Result<Captured> {
        if depth == Depth::DiskOnly {
            self.set_frozen(true).await?;
        }
        // Most of the sync happens here, while the guest still runs.
        self.volume.sync().await?;
        self.stop().await?;
        let memory = match depth {
            Depth::Everything => {
                Some(self.slot.vm.capture().await.or_internal("capturing memory")?)
            }
            Depth::DiskOnly => None,
        };
        self.volume.sync().await?;
        let sealed = self.volume.seal(memory, self.purpose == Purpose::Build).await?;

        let platform = Some(self.node.config.hypervisor.launcher.platform());
        let head = Manifest { resources: Some(self.resources), stacks: sealed.stacks, platform };
        Ok(Captured {
            manifest: if depth == Depth::DiskOnly { head.without_memory() } else { head.clone() },
            head,
            added_memory_bytes: sealed.added_memory_bytes,
            added_disk_bytes: sealed.added_disk_bytes,
        })
    }

    /// Follow it with `run_on` or `destroy`.
    pub async fn stop(&mut self) -> Result<()> {
        self.stopped_at = Some(Instant::now());
        self.slot.vm.pause().await.or_internal("stopping a VM")
    }

    pub async fn run_on(&mut self, depth: Depth) -> Result<()> {
        self.slot.vm.resume().await.or_internal("resuming a VM")?;
        if let Some(since) = self.stopped_at.take() {
            metrics::histogram!("coppice_guest_stall_seconds").record(since.elapsed());
        }
        if depth == Depth::DiskOnly { self.set_frozen(false).await } else { Ok(()) }
    }
}
