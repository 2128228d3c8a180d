//! From a VM to a manifest. Pause, snapshot and fork all begin here.

use coppice_proto::{
    internal::{Capture, Manifest},
    time,
};
use tonic::Result;

use super::Guest;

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
        let captured = self.capture_and(depth, false).await;
        let thawed = self.thaw(depth).await;
        captured.and_then(|captured| thawed.map(|()| captured))
    }

    /// Whatever this returns, follow it with `run_on` or `destroy`.
    pub async fn stop_and_capture(&mut self, depth: Depth) -> Result<Captured> {
        self.capture_and(depth, true).await
    }

    /// The next capture counts its bytes too.
    pub async fn capture_in_background(&mut self) -> Result<()> {
        let capture = self.machine.capture(false, false).await?;
        note_stall(&capture, "background");
        self.uncounted.0 += capture.added_memory_bytes;
        self.uncounted.1 += capture.added_disk_bytes;
        Ok(())
    }

    pub async fn run_on(&mut self, depth: Depth) -> Result<()> {
        self.machine.run().await?;
        self.thaw(depth).await
    }

    #[tracing::instrument(target = "phase", name = "capture", skip_all)]
    async fn capture_and(&mut self, depth: Depth, stay_stopped: bool) -> Result<Captured> {
        let disk_only = depth == Depth::DiskOnly;
        if disk_only {
            self.set_frozen(true).await?;
        }
        let capture = self.machine.capture(disk_only, stay_stopped).await?;
        if !stay_stopped {
            note_stall(&capture, "request");
        }
        let (memory_bytes, disk_bytes) = std::mem::take(&mut self.uncounted);
        let head = capture.head.unwrap_or_default();
        Ok(Captured {
            manifest: if disk_only { head.without_memory() } else { head.clone() },
            head,
            added_memory_bytes: memory_bytes + capture.added_memory_bytes,
            added_disk_bytes: disk_bytes + capture.added_disk_bytes,
        })
    }

    async fn thaw(&mut self, depth: Depth) -> Result<()> {
        if depth == Depth::DiskOnly { self.set_frozen(false).await } else { Ok(()) }
    }
}

fn note_stall(capture: &Capture, cause: &'static str) {
    let stall = time::duration(capture.stall.unwrap_or_default());
    metrics::histogram!("coppice_guest_stall_seconds", "cause" => cause).record(stall);
}
