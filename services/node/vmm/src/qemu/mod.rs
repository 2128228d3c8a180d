//! QEMU's `microvm` under software emulation, for hosts where Firecracker cannot run.

mod pages;
mod program;
mod qmp;

use std::ops::RangeInclusive;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};

use crate::console::{Console, Stage};
use crate::diffs::Diff;
use crate::error::{Context, Error, Result, needs};
use crate::hypervisor::Hypervisor;
use crate::jail::{self, Jail};
use crate::process::Process;
use crate::{Machine, blocking, kernel};
use pages::{GuestMemory, Hashes};
pub use program::Program;
use qmp::Qmp;

/// The emulated timer runs at 1000 MHz. A booting kernel measures it once, and gets it wrong if the
/// host is busy just then. Too high a result makes every sleep late, in all the guest's snapshots.
/// Too low a one makes it wake early and go back to sleep, or never finish booting.
const USABLE_TIMER_MHZ: RangeInclusive<u32> = 600..=1050;
const BOOT_TRIES: u32 = 8;

/// Emulated hardware is the same on every host.
pub fn cpu_digest() -> String {
    let hardware = program::HARDWARE.map(|(_, value)| value).join(" ");
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(hardware.as_bytes()))
}

pub struct Qemu {
    program: Program,
    process: Process,
    qmp: Qmp,
    memory: Option<Arc<GuestMemory>>,
    saved: Arc<Hashes>,
}

impl Qemu {
    fn new(program: Program, process: Process, qmp: Qmp) -> Self {
        Self { program, process, qmp, memory: None, saved: Arc::default() }
    }

    /// Builds the machine, on a snapshot's memory or on zeros.
    async fn build(&mut self, machine: &Machine, from_snapshot: bool) -> Result<()> {
        let size = machine.memory_bytes();
        let memory = if from_snapshot {
            json!({
                "qom-type": "memory-backend-file", "id": "memory", "size": size,
                "mem-path": jail::MEMORY, "share": false, "readonly": true, "rom": "off",
            })
        } else {
            json!({ "qom-type": "memory-backend-ram", "id": "memory", "size": size })
        };
        self.qmp.call("object-add", memory).await?;
        for (property, value) in [
            ("memory", json!({ "size": size })),
            ("memory-backend", json!("/objects/memory")),
            ("smp", json!({ "cpus": machine.cpus, "maxcpus": machine.cpus })),
        ] {
            let setting = json!({ "path": "/machine", "property": property, "value": value });
            self.qmp.call("qom-set", setting).await?;
        }
        self.qmp.call("blockdev-add", disk(machine)).await?;
        self.qmp.call("x-exit-preconfig", json!({})).await?;

        let address = self.memory_address().await?;
        let memory = GuestMemory::open(self.process.id(), address, size, !from_snapshot)
            .context("open the guest's memory")
            .map_err(needs("CAP_SYS_PTRACE"))?;
        self.memory = Some(Arc::new(memory));
        Ok(())
    }

    /// Returns the memory, which is still to be saved.
    async fn save_devices(&mut self) -> Result<Arc<GuestMemory>> {
        let memory = self.memory.clone();
        let memory =
            memory.ok_or_else(|| Error::Unsupported("there is no guest to save".into()))?;
        // The one command that saves devices without memory. It needs no Xen.
        let arguments = json!({ "filename": jail::STATE, "live": false });
        self.qmp.call("xen-save-devices-state", arguments).await?;
        Ok(memory)
    }

    async fn memory_address(&mut self) -> Result<u64> {
        let request = "gpa2hva 0";
        let answer =
            self.qmp.call("human-monitor-command", json!({ "command-line": request })).await?;
        let address = answer.as_str().and_then(|text| text.trim().rsplit_once("0x"));
        address
            .and_then(|(_, digits)| u64::from_str_radix(digits, 16).ok())
            .ok_or_else(|| Error::Refused { request: request.into(), reason: answer.to_string() })
    }
}

fn disk(machine: &Machine) -> Value {
    use coppice_proto::internal::volume::Disk;
    let driver = match machine.volume.disk {
        Some(Disk::DiskFile(_)) => "file",
        Some(Disk::DiskDevice(_)) => "host_device",
        None => return json!({ "driver": "null-co", "node-name": "disk", "read-zeroes": true }),
    };
    json!({
        "driver": driver, "node-name": "disk", "filename": jail::DISK, "locking": "off",
        // The guest has its own cache, and only a capture makes its disk last.
        "cache": { "direct": true, "no-flush": true }, "discard": "unmap",
    })
}

#[async_trait]
impl Hypervisor for Qemu {
    fn process(&mut self) -> &mut Process {
        &mut self.process
    }

    async fn boot(&mut self, jail: &Jail, machine: &Machine, arguments: &str) -> Result<()> {
        // The kernel is verbose until it starts envd, so that it tells what it measured.
        let arguments =
            format!("{arguments} reboot=t apic=verbose loglevel=7 sysctl.kernel.printk=4");
        let options =
            ["-kernel", kernel::IMAGE, "-initrd", kernel::INITRAMFS, "-append", &arguments];
        for _ in 0..BOOT_TRIES {
            // QEMU must know from the start whether it will load or boot. Loading is what has to
            // be quick, so booting pays for another process.
            self.process.kill().await;
            (self.process, self.qmp) = self.program.start(jail, &options).await?;
            self.build(machine, false).await?;
            let measured =
                |console: &Console| console.timer_mhz.is_some() || console.stage >= Stage::Init;
            let console = self.process.console.wait_for(measured).await;
            match console.ok().and_then(|console| console.timer_mhz) {
                Some(mhz) if !USABLE_TIMER_MHZ.contains(&mhz) => {
                    tracing::debug!(mhz, "a guest mismeasured its timer")
                }
                _ => break,
            }
        }
        Ok(())
    }

    async fn load(&mut self, machine: &Machine) -> Result<()> {
        self.build(machine, true).await?;
        self.qmp
            .call("migrate-incoming", json!({ "uri": format!("file:{}", jail::STATE) }))
            .await?;
        self.qmp.until_running().await
    }

    async fn pause(&mut self) -> Result<()> {
        self.qmp.call("stop", json!({})).await.map(drop)
    }

    async fn resume(&mut self) -> Result<()> {
        self.qmp.call("cont", json!({})).await.map(drop)
    }

    async fn save(&mut self, diff: &Diff) -> Result<()> {
        let memory = self.save_devices().await?;
        let (saved, file) = (self.saved.clone(), diff.file.clone());
        let changes =
            blocking(move || memory.write_changes(&saved, &file).context("save changed pages"))
                .await?;
        Arc::make_mut(&mut self.saved).extend(changes);
        Ok(())
    }

    async fn save_full(&mut self, file: &Diff) -> Result<()> {
        let (memory, file) = (self.save_devices().await?, file.file.clone());
        blocking(move || memory.write_all(&file).context("save all pages")).await
    }

    async fn ended_by_guest(&mut self) -> bool {
        self.qmp.shut_down_by_guest().await
    }
}
