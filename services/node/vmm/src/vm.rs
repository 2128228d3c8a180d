//! One hypervisor process in its jail, and the guest in it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use coppice_proto::guest::BUILDER_ARGUMENT;
use tokio::time::timeout;

use crate::console::{Console, Stage};
use crate::diffs::{DiffPath, Shelf};
use crate::error::{Context, Error, Result};
use crate::hypervisor::Hypervisor;
use crate::jail::Jail;
use crate::launcher::MIN_MEMORY_MIB;
use crate::{Capture, Exit, Machine};

const BOOT_DEADLINE: Duration = Duration::from_secs(300);
/// A kernel speaks within a second even under nested emulation, but not on a KVM that only
/// pretends to run it.
const FIRST_WORDS_DEADLINE: Duration = Duration::from_secs(10);
/// A request may have to wait for the guest's disk and memory to be fetched.
const REQUEST_DEADLINE: Duration = Duration::from_secs(600);

/// Boots or loads once. Dropping it is like `destroy`, without the wait.
pub struct Vm {
    /// Empty only while the VM is dropped.
    parts: Option<Parts>,
    kernel_arguments: Arc<str>,
}

/// Dropped in this order, which blocks until the process is gone.
struct Parts {
    hypervisor: Box<dyn Hypervisor>,
    /// Those that the disk server has not been seen to take, oldest first.
    diffs: Vec<DiffPath>,
    jail: Jail,
}

impl Vm {
    pub(crate) fn new(hypervisor: Box<dyn Hypervisor>, jail: Jail, arguments: Arc<str>) -> Self {
        Self {
            parts: Some(Parts { hypervisor, diffs: Vec::new(), jail }),
            kernel_arguments: arguments,
        }
    }

    fn parts(&mut self) -> &mut Parts {
        self.parts.as_mut().expect("only dropping a VM takes its parts")
    }

    /// Returns once envd listens.
    pub async fn boot(&mut self, machine: &Machine, builder: bool) -> Result<()> {
        self.start_kernel(machine, if builder { BUILDER_ARGUMENT } else { "" }).await?;
        self.await_console("booting", BOOT_DEADLINE, Stage::Ready).await
    }

    pub(crate) async fn probe(&mut self) -> Result<()> {
        let machine = Machine { cpus: 1, memory_mib: MIN_MEMORY_MIB, volume: Default::default() };
        self.start_kernel(&machine, "loglevel=7 earlyprintk=ttyS0").await?;
        self.await_console(
            "waiting for a guest kernel's first words",
            FIRST_WORDS_DEADLINE,
            Stage::Kernel,
        )
        .await?;
        self.await_console("booting a kernel", BOOT_DEADLINE, Stage::Init).await
    }

    async fn start_kernel(&mut self, machine: &Machine, extra_arguments: &str) -> Result<()> {
        let arguments = format!("{} {extra_arguments}", self.kernel_arguments);
        let Parts { hypervisor, jail, .. } = self.parts();
        jail.furnish(&machine.volume)?;
        let outcome = timeout(REQUEST_DEADLINE, hypervisor.boot(jail, machine, &arguments)).await;
        hypervisor.process().explain("booting", REQUEST_DEADLINE, outcome.ok()).await
    }

    async fn await_console(
        &mut self,
        during: &'static str,
        deadline: Duration,
        stage: Stage,
    ) -> Result<()> {
        let process = self.parts().hypervisor.process();
        let reached = |console: &Console| console.stage >= stage;
        let closed = |_| Error::Connection(io::ErrorKind::UnexpectedEof.into());
        let wait = async { process.console.wait_for(reached).await.map(drop).map_err(closed) };
        let outcome = timeout(deadline, wait).await;
        process.explain(during, deadline, outcome.ok()).await
    }

    /// Restores the volume's memory and device state, and leaves the guest running.
    pub async fn load(&mut self, machine: &Machine) -> Result<()> {
        let Parts { hypervisor, jail, .. } = self.parts();
        jail.furnish(&machine.volume)?;
        let outcome = timeout(REQUEST_DEADLINE, hypervisor.load(machine)).await;
        hypervisor.process().explain("loading a snapshot", REQUEST_DEADLINE, outcome.ok()).await
    }

    pub async fn pause(&mut self) -> Result<()> {
        let hypervisor = &mut self.parts().hypervisor;
        let outcome = timeout(REQUEST_DEADLINE, hypervisor.pause()).await;
        hypervisor.process().explain("pausing", REQUEST_DEADLINE, outcome.ok()).await
    }

    pub async fn resume(&mut self) -> Result<()> {
        let hypervisor = &mut self.parts().hypervisor;
        let outcome = timeout(REQUEST_DEADLINE, hypervisor.resume()).await;
        hypervisor.process().explain("resuming", REQUEST_DEADLINE, outcome.ok()).await
    }

    /// Saves what a paused guest has changed since the last capture or the load. Earlier diffs that
    /// still exist come first, so nothing is missed after a failure here or in the disk server.
    pub async fn capture(&mut self) -> Result<Capture> {
        let parts = self.parts();
        parts.diffs.retain(|diff| !diff.is_taken());
        let site = parts.jail.site.clone();
        let mut outcome = Ok(());
        // Firecracker tells why it failed only in prose, so any refusal may be a full shelf.
        for shelf in &site.shelves.0 {
            outcome = parts.save(shelf).await;
            if !matches!(outcome, Err(Error::Refused { .. } | Error::Io { .. })) {
                break;
            }
        }
        outcome?;
        let memory_diffs = parts.diffs.iter().map(|diff| diff.0.clone()).collect();
        Ok(Capture { memory_diffs, device_state: parts.jail.state()? })
    }

    /// Saves all of a paused guest's memory as `memory_file`, on the filesystem of `Config::spill`,
    /// and returns its device state. The benchmark compares `capture` with this.
    pub async fn save_full(&mut self, memory_file: &Path) -> Result<Bytes> {
        let Parts { hypervisor, jail, .. } = self.parts();
        let on_disk = jail.site.shelves.0.last().expect("there is always a shelf");
        let file = on_disk.create(jail.uid)?;
        let outcome = timeout(REQUEST_DEADLINE, hypervisor.save_full(&file)).await;
        hypervisor.process().explain("saving", REQUEST_DEADLINE, outcome.ok()).await?;
        fs::rename(&file.finish().0, memory_file).at("create", memory_file)?;
        jail.state()
    }

    /// Waits for the process to end. Cancel-safe, and can be asked again.
    pub async fn exited(&mut self) -> Exit {
        let hypervisor = &mut self.parts().hypervisor;
        let clean = hypervisor.process().ended().await.is_some_and(|status| status.success());
        let halted = hypervisor.process().console.borrow().halted;
        let by_guest = halted || (clean && hypervisor.ended_by_guest().await);
        let report = hypervisor.process().obituary("running").await;
        if by_guest {
            tracing::debug!("{report}");
            Exit::Guest
        } else {
            tracing::warn!("{report}");
            Exit::Hypervisor
        }
    }

    /// It can change when the guest boots.
    pub fn pid(&mut self) -> u32 {
        self.parts().hypervisor.process().id()
    }

    pub fn has_exited(&mut self) -> bool {
        self.parts().hypervisor.process().status().is_some()
    }

    /// Returns once the process, its jail, its cgroup and its leftover diffs are gone.
    pub async fn destroy(mut self) {
        self.parts().hypervisor.process().kill().await;
        let parts = self.parts.take();
        // This fails only while the runtime shuts down, which drops the parts too.
        let _ = tokio::task::spawn_blocking(move || drop(parts)).await;
    }
}

impl Parts {
    async fn save(&mut self, shelf: &Shelf) -> Result<()> {
        let diff = shelf.create(self.jail.uid)?;
        let outcome = timeout(REQUEST_DEADLINE, self.hypervisor.save(&diff)).await;
        self.hypervisor.process().explain("capturing", REQUEST_DEADLINE, outcome.ok()).await?;
        self.diffs.push(diff.finish());
        Ok(())
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && let Some(parts) = self.parts.take()
        {
            runtime.spawn_blocking(move || drop(parts));
        }
    }
}
