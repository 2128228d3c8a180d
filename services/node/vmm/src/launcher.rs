//! Checks the host once, then starts hypervisors on it.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use coppice_proto::{ids, internal};

use crate::diffs::Shelves;
use crate::error::{Context, Error, Result};
use crate::hypervisor::Hypervisor;
use crate::jail::{self, Directory, Jail, Site};
use crate::{Config, Kind, Vm, blocking, firecracker, kernel, qemu};

pub(crate) const MAX_CPUS: u32 = 32;
/// The kernel and envd need this much to boot.
pub(crate) const MIN_MEMORY_MIB: u32 = 128;

pub struct Launcher {
    site: Arc<Site>,
    program: Program,
    platform: internal::Platform,
    kernel_arguments: Arc<str>,
    host_memory_mib: u64,
}

enum Program {
    Firecracker(firecracker::Program),
    Qemu(qemu::Program),
}

impl Launcher {
    pub async fn new(config: Config) -> Result<Self> {
        blocking(move || Self::prepare(config)).await
    }

    fn prepare(mut config: Config) -> Result<Self> {
        for path in [&mut config.assets, &mut config.jails, &mut config.files, &mut config.spill] {
            *path = std::path::absolute(&*path).at("resolve", path)?;
        }
        let (program, version, cpu) = match config.kind {
            Kind::Firecracker => {
                let program = firecracker::Program::find(&config.assets)?;
                let version = program.version;
                (Program::Firecracker(program), version, firecracker::cpu_digest()?)
            }
            Kind::Qemu => {
                let program = qemu::Program::find()?;
                let version = program.version;
                (Program::Qemu(program), version, qemu::cpu_digest())
            }
        };
        let directory = Directory(config.jails.join(&ids::random()[..6]));
        jail::make_directory(&directory.0)?;
        let platform = internal::Platform {
            hypervisor: config.kind.to_string(),
            hypervisor_version: version.map(|part| part.to_string()).join("."),
            cpu,
            guest: kernel::install(&config.assets, &directory.0)?,
        };
        let shelves = Shelves::new(&directory.0, config.capture_budget_bytes, &config.spill)?;
        let host = nix::sys::sysinfo::sysinfo().context("read the host's memory size")?;
        Ok(Self {
            site: Arc::new(Site { config, shelves, directory }),
            program,
            platform,
            kernel_arguments: kernel::arguments()?.into(),
            host_memory_mib: host.ram_total() >> 20,
        })
    }

    pub fn platform(&self) -> internal::Platform {
        self.platform.clone()
    }

    /// Fails with [`Error::Size`] if no guest of this size can run here.
    pub fn check_size(&self, cpus: u32, memory_mib: u32) -> Result<()> {
        if !(1..=MAX_CPUS).contains(&cpus) {
            return Err(Error::Size(format!("a guest has 1 to {MAX_CPUS} CPUs, not {cpus}")));
        }
        let most = self.host_memory_mib;
        if memory_mib < MIN_MEMORY_MIB || u64::from(memory_mib) > most {
            return Err(Error::Size(format!(
                "a guest on this host has {MIN_MEMORY_MIB} to {most} MiB of memory, not {memory_mib}"
            )));
        }
        match &self.program {
            Program::Firecracker(program) => program.check_memory(memory_mib),
            Program::Qemu(_) => Ok(()),
        }
    }

    /// Finds out whether this hypervisor really runs guests here. That `/dev/kvm` opens does not
    /// prove it.
    pub async fn probe(&self, uid: u32, netns: BorrowedFd<'_>) -> Result<()> {
        let mut vm = self.spawn(uid, netns).await?;
        let outcome = vm.probe().await;
        vm.destroy().await;
        outcome
    }

    /// Starts an idle hypervisor as `uid`, which must own the tap in `netns`.
    pub async fn spawn(&self, uid: u32, netns: BorrowedFd<'_>) -> Result<Vm> {
        let netns = netns.try_clone_to_owned().context("keep the network namespace")?;
        let name = match &self.program {
            Program::Firecracker(program) => program.name(),
            Program::Qemu(_) => "qemu".as_ref(),
        };
        let jail = Jail::new(self.site.clone(), name, uid, netns)?;
        let hypervisor: Box<dyn Hypervisor> = match &self.program {
            Program::Firecracker(program) => Box::new(program.spawn(&jail).await?),
            Program::Qemu(program) => Box::new(program.spawn(&jail).await?),
        };
        Ok(Vm::new(hypervisor, jail, self.kernel_arguments.clone()))
    }
}

pub(crate) type Version = [u32; 3];

/// Asks a program for its version, and refuses one older than `oldest`.
pub(crate) fn version_of(program: &Path, oldest: Version) -> Result<Version> {
    let output = Command::new(program).arg("--version").output().at("run", program)?;
    let name = program.display();
    match parse_version(&String::from_utf8_lossy(&output.stdout)) {
        Some(version) if version >= oldest => Ok(version),
        Some([major, minor, _]) => Err(Error::Unsupported(format!(
            "{name} is version {major}.{minor}, but {}.{} or later is needed",
            oldest[0], oldest[1]
        ))),
        None => Err(Error::Unsupported(format!("{name} does not tell its version"))),
    }
}

fn parse_version(text: &str) -> Option<Version> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| {
        let parts: Option<Vec<u32>> = word.split('.').map(|part| part.parse().ok()).collect();
        parts?.try_into().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_found_in_both_programs_banners() {
        assert_eq!(parse_version("Firecracker v1.17.0-dev\n"), Some([1, 17, 0]));
        assert_eq!(parse_version("QEMU emulator version 8.2.2 (1:8.2.3+ds)"), Some([8, 2, 2]));
        assert_eq!(parse_version("x86_64 1.2"), None);
    }
}
