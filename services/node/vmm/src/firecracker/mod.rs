//! Stock Firecracker under its jailer. Every request here but the balloon's is valid from 1.12 on.

mod api;
mod cgroup;
mod program;

use async_trait::async_trait;
use coppice_proto::guest::TAP_NAME;
use firecracker_rs_sdk::events::{
    CreateSnapshot, CreateSyncAction, LoadSnapshot, PatchVm, PutGuestBootSource, PutGuestDriveByID,
    PutGuestNetworkInterfaceByID, PutMachineConfiguration,
};
use firecracker_rs_sdk::models::{
    ActionType, BackendType, BootSource, CacheType, Drive, InstanceActionInfo,
    MachineConfiguration, MemoryBackend, NetworkInterface, SnapshotCreateParams,
    SnapshotLoadParams, SnapshotType, VM_STATE_PAUSED, VM_STATE_RESUMED,
};
use serde_json::json;

use crate::diffs::Diff;
use crate::error::{Context, Error, Result};
use crate::hypervisor::{Hypervisor, guest_mac};
use crate::jail::{self, Jail};
use crate::process::Process;
use crate::{Machine, blocking, kernel};
use api::{Api, Put};
use cgroup::Cgroup;
pub use program::{Program, cpu_digest};

pub struct Firecracker {
    process: Process,
    /// Dropped after the process.
    cgroup: Cgroup,
    api: Api,
    takes_free_pages: bool,
    /// Firecracker may have forgotten changes that reached no diff, so the next must hold all pages.
    dirty_set_lost: bool,
}

#[async_trait]
impl Hypervisor for Firecracker {
    fn process(&mut self) -> &mut Process {
        &mut self.process
    }

    async fn boot(&mut self, _: &Jail, machine: &Machine, arguments: &str) -> Result<()> {
        self.cgroup.fit(machine)?;
        let size = MachineConfiguration {
            vcpu_count: machine.cpus as isize,
            mem_size_mib: machine.memory_mib as isize,
            track_dirty_pages: Some(true),
            cpu_template: None,
            smt: None,
            huge_pages: None,
        };
        self.api.call(PutMachineConfiguration(&size)).await?;
        let source = BootSource {
            kernel_image_path: kernel::IMAGE.into(),
            initrd_path: Some(kernel::INITRAMFS.into()),
            // Firecracker exits on a reset through the keyboard controller.
            boot_args: Some(format!("{arguments} reboot=k")),
        };
        self.api.call(PutGuestBootSource(&source)).await?;
        if machine.volume.disk.is_some() {
            let drive = Drive {
                drive_id: "disk".into(),
                path_on_host: jail::DISK.into(),
                // envd mounts it, not the kernel.
                is_root_device: false,
                is_read_only: false,
                // Only a capture makes the disk last, so the guest's flushes would buy nothing.
                cache_type: Some(CacheType::Unsafe),
                partuuid: None,
                rate_limiter: None,
                io_engine: None,
                socket: None,
            };
            self.api.call(PutGuestDriveByID(&drive)).await?;
        }
        let interface = NetworkInterface {
            iface_id: "eth0".into(),
            host_dev_name: TAP_NAME.into(),
            guest_mac: Some(guest_mac()),
            rx_rate_limiter: None,
            tx_rate_limiter: None,
        };
        self.api.call(PutGuestNetworkInterfaceByID(&interface)).await?;
        if self.takes_free_pages {
            // Never inflated: the guest itself reports what it has freed. A later diff omits those
            // pages, so they come back stale, which a free page may.
            let balloon =
                json!({ "amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true });
            self.api.call(Put("/balloon", balloon)).await?;
        }
        let start = InstanceActionInfo { action_type: ActionType::InstanceStart };
        self.api.call(CreateSyncAction(&start)).await
    }

    async fn load(&mut self, machine: &Machine) -> Result<()> {
        self.cgroup.fit(machine)?;
        let memory =
            MemoryBackend { backend_type: BackendType::File, backend_path: jail::MEMORY.into() };
        let snapshot = SnapshotLoadParams {
            snapshot_path: jail::STATE.into(),
            mem_backend: Some(memory),
            mem_file_path: None,
            // Since 1.13 also called `track_dirty_pages`, a name that 1.12 refuses.
            enable_diff_snapshots: Some(true),
            resume_vm: Some(true),
        };
        self.api.call(LoadSnapshot(&snapshot)).await
    }

    async fn pause(&mut self) -> Result<()> {
        self.api.call(PatchVm(&VM_STATE_PAUSED)).await
    }

    async fn resume(&mut self) -> Result<()> {
        self.api.call(PatchVm(&VM_STATE_RESUMED)).await
    }

    async fn save(&mut self, diff: &Diff) -> Result<()> {
        let was_lost = std::mem::replace(&mut self.dirty_set_lost, true);
        let snapshot = SnapshotCreateParams {
            snapshot_type: Some(if was_lost { SnapshotType::Full } else { SnapshotType::Diff }),
            snapshot_path: jail::STATE.into(),
            mem_file_path: diff.path_in_jail.clone().into(),
            version: None,
        };
        let outcome = self.api.call(CreateSnapshot(&snapshot)).await;
        match outcome {
            Ok(()) => self.dirty_set_lost = false,
            // Firecracker keeps its dirty set unless it failed in its last step, the sync. The
            // kernel would report that failure on our descriptor too.
            Err(Error::Refused { .. }) => {
                let file = diff.file.clone();
                blocking(move || file.sync_all().context("sync a diff")).await?;
                self.dirty_set_lost = was_lost;
            }
            Err(_) => {}
        }
        outcome
    }

    async fn save_full(&mut self, file: &Diff) -> Result<()> {
        self.dirty_set_lost = true;
        let outcome = self.save(file).await;
        self.dirty_set_lost = true;
        outcome
    }

    async fn ended_by_guest(&mut self) -> bool {
        // Nothing else makes Firecracker exit successfully.
        true
    }
}
