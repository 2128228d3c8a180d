//! The server's hypervisor, kernel and envd, driven directly and on ordinary files.
//!
//! *Floor* has its processes started and its memory file in RAM before the clock runs. *Plain* takes
//! a Full snapshot and a sparse copy of the disk, and starts a process for each VM.

pub mod envd;

use std::{
    fs::{self, File, Permissions},
    io,
    os::{
        fd::AsFd,
        unix::fs::{PermissionsExt, chown},
    },
    path::PathBuf,
    thread,
    time::Instant,
};

use anyhow::{Context, Result};
use coppice_bench::samples::{milliseconds_since, timed};
use coppice_net::{Egress, EgressConfig, Namespace};
use coppice_proto::{
    guest::ENVD_PORT,
    ids,
    internal::{Volume, volume::Disk},
};
use coppice_vmm::{Config, Kind, Launcher, Machine, Vm};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use tokio::{process::Command, sync::Mutex};

use self::envd::Envd;
use crate::{
    host,
    losses::all_of,
    worker::{Bench, GUEST_MIB},
    workload::Shell,
};

/// Below the range that nodes use.
const UID: u32 = 0x70ff_0000;
/// As many as a node lets start at once.
const STARTS_PER_CPU: usize = 2;

pub struct References {
    site: Site,
    /// Floor's guests share its disk, since they only run `true`.
    floor: Volume,
    /// The guest that Plain captures.
    parent: Mutex<Guest>,
    parent_disk: PathBuf,
    pub parent_shell: Envd,
}

struct Site {
    launcher: Launcher,
    egress: Egress,
    files: PathBuf,
}

struct Guest {
    vm: Vm,
    namespace: Namespace,
}

impl References {
    pub async fn start(bench: &Bench) -> Result<Self> {
        let site = Site::new(bench).await?;
        let disk = site.copy_disk(host::prepared("base.ext4")).await?;
        let parent_disk = site.files.join(&disk);
        let mut parent = site.spawn().await?;
        let volume = Volume { disk: Some(Disk::DiskFile(disk)), ..Volume::default() };
        parent.vm.boot(&machine(volume), false).await?;
        let parent_shell = parent.envd().await?;
        parent_shell.handshake().await?;
        bench.settings.workload.install(&parent_shell).await?;
        bench.settings.workload.step(&parent_shell).await?;
        parent_shell.sh("sync").await?;
        parent_shell.first_command().await?;
        let floor = site.snapshot(&mut parent.vm, parent_disk.clone()).await?;
        Ok(Self { site, floor, parent: Mutex::new(parent), parent_disk, parent_shell })
    }

    /// From the first load until `count` guests have each completed a command.
    pub async fn floor(&self, count: usize) -> Result<f64> {
        let spawning = stream::iter(0..count).map(|_| self.site.spawn());
        let spare: Vec<_> = spawning.buffer_unordered(at_once()).try_collect().await?;
        let began = Instant::now();
        let starts = stream::iter(spare).map(|guest| guest.restore(self.floor.clone()));
        let guests: Vec<_> = all_of(count, starts.buffer_unordered(at_once())).await?;
        let took = milliseconds_since(began);
        join_all(guests.into_iter().map(Guest::destroy)).await;
        Ok(took)
    }

    /// Reads Floor's memory file, which other rows may have pushed out of RAM.
    pub fn warm_floor(&self) -> Result<()> {
        io::copy(&mut File::open(self.site.files.join(&self.floor.memory_file))?, &mut io::sink())?;
        Ok(())
    }

    /// From stopping the parent until it runs again, and `children` have each completed a command.
    pub async fn plain(&self, children: usize) -> Result<f64> {
        let (site, parent) = (&self.site, &mut self.parent.lock().await.vm);
        let (mut snapshot, mut started) = (Volume::default(), Vec::new());
        let took = timed(async {
            snapshot = site.snapshot(parent, self.parent_disk.clone()).await?;
            let starts = stream::iter(0..children).map(async |_| {
                let disk = site.copy_disk(site.disk_of(&snapshot)?).await?;
                let own = Volume { disk: Some(Disk::DiskFile(disk.clone())), ..snapshot.clone() };
                anyhow::Ok((site.spawn().await?.restore(own).await?, site.files.join(disk)))
            });
            started = all_of(children, starts.buffer_unordered(at_once())).await?;
            anyhow::Ok(())
        });
        let took = took.await?;
        for (guest, disk) in started {
            guest.destroy().await;
            fs::remove_file(disk)?;
        }
        fs::remove_file(site.disk_of(&snapshot)?)?;
        fs::remove_file(site.files.join(snapshot.memory_file))?;
        // What this left for the host's disk must not slow the next sample.
        nix::unistd::syncfs(File::open(&site.files)?)?;
        Ok(took)
    }

    pub async fn destroy(self) {
        self.parent.into_inner().destroy().await;
    }
}

impl Site {
    async fn new(bench: &Bench) -> Result<Self> {
        let (server, nodes) = (bench.server()?, bench.client.describe().await?.nodes);
        let is_qemu = nodes.iter().any(|node| node.hypervisor == Kind::Qemu.to_string());
        let files = server.scratch("files")?;
        let config = Config {
            kind: if is_qemu { Kind::Qemu } else { Kind::Firecracker },
            assets: host::assets(),
            jails: host::RUN.into(),
            files: files.clone(),
            spill: server.scratch("spill")?,
            // It also sizes Firecracker's cgroup, which pays for the Full snapshot's page cache.
            capture_budget_bytes: 2 * (u64::from(GUEST_MIB) << 20),
        };
        let egress = Egress::new(EgressConfig::default())?;
        Ok(Self { launcher: Launcher::new(config).await?, egress, files })
    }

    async fn spawn(&self) -> Result<Guest> {
        let namespace = self.egress.namespace(UID).await?;
        Ok(Guest { vm: self.launcher.spawn(UID, namespace.as_fd()).await?, namespace })
    }

    async fn snapshot(&self, vm: &mut Vm, disk: PathBuf) -> Result<Volume> {
        let memory_file = ids::random();
        let memory = self.files.join(&memory_file);
        vm.pause().await?;
        let device_state = vm.save_full(&memory).await?;
        let disk = Some(Disk::DiskFile(self.copy_disk(disk).await?));
        vm.resume().await?;
        fs::set_permissions(memory, Permissions::from_mode(0o444))?;
        Ok(Volume { disk, memory_file, device_state, ..Volume::default() })
    }

    /// Returns the copy's name.
    async fn copy_disk(&self, source: PathBuf) -> Result<String> {
        let name = ids::random();
        let copy = self.files.join(&name);
        host::run(Command::new("cp").arg("--sparse=always").args([&source, &copy])).await?;
        chown(copy, Some(UID), Some(UID))?;
        Ok(name)
    }

    fn disk_of(&self, volume: &Volume) -> Result<PathBuf> {
        let (Disk::DiskFile(name) | Disk::DiskDevice(name)) =
            volume.disk.as_ref().context("no disk")?;
        Ok(self.files.join(name))
    }
}

impl Guest {
    async fn envd(&self) -> Result<Envd> {
        Envd::over(async { Ok(self.namespace.connect(ENVD_PORT).await?) }).await
    }

    async fn restore(mut self, volume: Volume) -> Result<Self> {
        self.vm.load(&machine(volume)).await?;
        self.envd().await?.first_command().await?;
        Ok(self)
    }

    async fn destroy(self) {
        self.vm.destroy().await;
    }
}

fn machine(volume: Volume) -> Machine {
    Machine { cpus: 1, memory_mib: GUEST_MIB, volume }
}

fn at_once() -> usize {
    STARTS_PER_CPU * thread::available_parallelism().map_or(1, usize::from)
}
