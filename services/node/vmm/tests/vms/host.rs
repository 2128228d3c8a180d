//! Stands in for the node: one network namespace, and plain files where the disk server's would be.

use std::fs::{self, File, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use coppice_proto::guest::{ENVD_PORT, GUEST_ADDRESS, HOST_ADDRESS, HOST_MAC, TAP_NAME};
use coppice_proto::internal::{Volume, volume::Disk};
use coppice_vmm::{Capture, Config, Kind, Launcher, Machine, Vm};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Whence, lseek};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub const MEMORY_BYTES: usize = 160 << 20;
pub const PAGE_BYTES: usize = 4096;
pub const DEADLINE: Duration = Duration::from_secs(120);

pub struct Host {
    pub config: Config,
    pub uid: u32,
    pub netns: File,
    /// What the diffs taken so far add up to.
    pub memory: Vec<u8>,
    _directory: TempDir,
}

impl Host {
    /// Moves the calling thread into namespaces of its own.
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET).expect("these tests need root");
        let none = None::<&str>;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        let uid = 1_900_000_000 + nix::unistd::gettid().as_raw() as u32;
        let mac = HOST_MAC.map(|byte| format!("{byte:02x}")).join(":");
        let directory = tempfile::tempdir().unwrap();
        let script = format!(
            "ip tuntap add {TAP_NAME} mode tap user {uid}
            ip link set {TAP_NAME} address {mac} addrgenmode none
            ip address add {HOST_ADDRESS}/30 dev {TAP_NAME}
            ip link set {TAP_NAME} up
            mkdir -m 755 jails files
            mke2fs -q -t ext4 files/disk 16M >/dev/null
            chown {uid} files/disk"
        );
        let status = Command::new("sh").args(["-ec", &script]).current_dir(&directory).status();
        assert!(status.unwrap().success());

        let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..");
        let config = Config {
            kind: match std::env::var("COPPICE_HYPERVISOR").as_deref() {
                Ok("firecracker") => Kind::Firecracker,
                _ => Kind::Qemu,
            },
            assets: checkout
                .join(std::env::var("COPPICE_ASSETS").unwrap_or("target/test-assets".into())),
            jails: directory.path().join("jails"),
            files: directory.path().join("files"),
            spill: directory.path().join("spill"),
            capture_budget_bytes: 1 << 30,
        };
        mount(Some("tmpfs"), &config.jails, Some("tmpfs"), MsFlags::empty(), none).unwrap();
        let netns = File::open("/proc/thread-self/ns/net").unwrap();
        Self { config, uid, netns, memory: vec![0; MEMORY_BYTES], _directory: directory }
    }

    pub async fn launcher(&self) -> Launcher {
        Launcher::new(self.config.clone()).await.unwrap()
    }

    pub async fn spawn(&self) -> Vm {
        self.launcher().await.spawn(self.uid, self.netns.as_fd()).await.unwrap()
    }

    pub async fn boot(&self) -> Vm {
        let mut vm = self.spawn().await;
        vm.boot(&machine(), true).await.unwrap_or_else(|error| panic!("{error}"));
        vm
    }

    /// Does what the disk server does with a capture. Returns the size of its diffs.
    pub fn take(&mut self, capture: &Capture) -> usize {
        let mut bytes = 0;
        for path in &capture.memory_diffs {
            let diff = File::open(path).unwrap();
            assert_eq!(diff.metadata().unwrap().len(), MEMORY_BYTES as u64);
            let mut end = 0;
            while let Ok(start) = lseek(&diff, end, Whence::SeekData) {
                end = lseek(&diff, start, Whence::SeekHole).unwrap();
                let extent = &mut self.memory[start as usize..end as usize];
                diff.read_exact_at(extent, start as u64).unwrap();
                bytes += extent.len();
            }
            fs::remove_file(path).unwrap();
        }
        bytes
    }

    /// The machine that the taken diffs and this capture's devices describe.
    pub fn snapshot(&self, capture: &Capture) -> Machine {
        let mut machine = machine();
        machine.volume.memory_file = "memory".into();
        machine.volume.device_state = capture.device_state.clone();
        let path = self.config.files.join("memory");
        fs::write(&path, &self.memory).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o444)).unwrap();
        machine
    }

    /// The `/proc` directory of the hypervisor, if there is one.
    pub fn process(&self) -> Option<PathBuf> {
        let mut processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        processes.find(|path| path.metadata().is_ok_and(|metadata| metadata.uid() == self.uid))
    }

    /// The pages in which the taken diffs differ from what the paused guest really has.
    pub fn missed_pages(&self) -> Vec<usize> {
        let process = self.process().unwrap();
        let maps = fs::read_to_string(process.join("maps")).unwrap();
        let address = maps.lines().find_map(|line| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let [start, end] = [start, end].map(|text| u64::from_str_radix(text, 16).unwrap());
            (end - start == MEMORY_BYTES as u64).then_some(start)
        });
        let mut real = vec![0; MEMORY_BYTES];
        File::open(process.join("mem"))
            .unwrap()
            .read_exact_at(&mut real, address.unwrap())
            .unwrap();
        let pages = real.chunks(PAGE_BYTES).zip(self.memory.chunks(PAGE_BYTES)).enumerate();
        pages.filter(|(_, (real, taken))| real != taken).map(|(page, _)| page).collect()
    }

    pub fn leftovers(&self) -> Vec<PathBuf> {
        let files =
            [&self.config.jails, &self.config.spill].map(|path| fs::read_dir(path).unwrap());
        files
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
            .chain(self.process())
            .collect()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        umount2(&self.config.jails, MntFlags::MNT_DETACH).unwrap();
    }
}

pub fn machine() -> Machine {
    let volume = Volume { disk: Some(Disk::DiskFile("disk".into())), ..Volume::default() };
    Machine { cpus: 1, memory_mib: (MEMORY_BYTES >> 20) as u32, volume }
}

/// Has envd open an HTTP/2 connection, which takes a working kernel, network card and process.
pub async fn greet_envd() {
    let greeting = async {
        let mut stream = tokio::net::TcpStream::connect((GUEST_ADDRESS, ENVD_PORT)).await?;
        stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await?;
        stream.read_u8().await
    };
    tokio::time::timeout(DEADLINE, greeting).await.expect("envd answers in time").unwrap();
}
