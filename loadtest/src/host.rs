//! The benchmark's own server, as its machine sees it: processes, memory and metrics.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    net::{Ipv4Addr, SocketAddrV4},
    path::{Path, PathBuf},
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_bench::samples::MIB;
use coppice_client::Sandbox;
use coppice_proto::guest::{GUEST_ADDRESS, TAP_NAME};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
};
use tokio::{
    net::{TcpSocket, TcpStream},
    process::Command,
    time::sleep,
};

use crate::{metrics::Metrics, workload::Shell};

/// Both are in the network namespace of `loadtest/with-server`.
pub const METRICS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 9100);
pub const OUTSIDE: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 8001);
/// A tmpfs, of which the server and the worker each have their own.
pub const RUN: &str = "/run/coppice";
/// The server has settled once it spends at most `QUIET_TICKS` hundredths of a second in this time.
const QUIET_FOR: Duration = Duration::from_millis(150);
const QUIET_TICKS: u64 = 2;
const SETTLE_WITHIN: Duration = Duration::from_secs(90);
/// In `/proc/meminfo`. Kernel stacks are part of `VmallocUsed`.
const KERNEL_FIELDS: [&str; 5] = ["Slab", "PageTables", "SecPageTables", "VmallocUsed", "Percpu"];

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// What `loadtest/prepare` has made.
pub fn prepared(name: &str) -> PathBuf {
    checkout().join("target/bench-assets").join(name)
}

pub fn assets() -> PathBuf {
    env::var_os("COPPICE_ASSETS").map_or_else(|| checkout().join("target/assets"), PathBuf::from)
}

/// Makes the worker's mounts vanish with it. Call it before any thread starts.
pub fn isolate() -> Result<()> {
    let none = None::<&str>;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)?;
    Ok(mount(Some("bench"), RUN, Some("tmpfs"), MsFlags::empty(), Some("mode=755,huge=never"))?)
}

/// Returns its output.
pub async fn run(command: &mut Command) -> Result<String> {
    let name = command.as_std().get_program().display().to_string();
    let output = command.kill_on_drop(true).stdin(Stdio::null()).output().await;
    let output = output.with_context(|| format!("cannot run {name}"))?;
    ensure!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?)
}

pub struct Server {
    pid: u32,
    keeper: u32,
    data: PathBuf,
}

/// In MiB.
pub struct Memory {
    pub total: f64,
    pub kernel: f64,
}

impl Server {
    pub fn find() -> Result<Self> {
        let data = PathBuf::from(env::var("COPPICE_DATA_DIR")?);
        let keeper = fs::read_to_string(data.join("keeper.lock"))?.trim().parse()?;
        Ok(Self { pid: env::var("COPPICE_SERVER_PIDS")?.parse()?, keeper, data })
    }

    /// A directory on the server's own filesystem, which is removed with its data.
    pub fn scratch(&self, name: &str) -> Result<PathBuf> {
        let path = self.data.join("bench").join(name);
        fs::create_dir_all(&path)?;
        Ok(path)
    }

    /// A name in the server's `RUN`.
    pub fn run_path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root{RUN}/{name}", self.pid).into()
    }

    /// The service, the keeper, the disk server and the hypervisors, each with its CPU ticks.
    fn processes(&self) -> BTreeMap<u32, u64> {
        let describe = |entry: fs::DirEntry| {
            let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
            let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
            let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split(' '));
            let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
            let is_ours =
                [self.pid, self.keeper].contains(&pid) || number(1)? == u64::from(self.keeper);
            is_ours.then_some((pid, number(11)? + number(12)?))
        };
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(describe).collect()
    }

    pub async fn settle(&self) {
        let (began, mut before) = (Instant::now(), self.processes());
        while began.elapsed() < SETTLE_WITHIN {
            sleep(QUIET_FOR).await;
            let now = self.processes();
            let spent = now.values().sum::<u64>().saturating_sub(before.values().sum());
            if now.keys().eq(before.keys()) && spent <= QUIET_TICKS {
                return;
            }
            before = now;
        }
    }

    /// The processes' own and mapped pages, and the whole machine's tmpfs and kernel memory.
    pub fn memory(&self) -> Result<Memory> {
        let machine = fs::read_to_string("/proc/meminfo")?;
        let kernel = mebibytes(&machine, &KERNEL_FIELDS);
        let mapped = self.processes().into_keys().map(mapped_memory).sum::<Result<f64>>()?;
        Ok(Memory { total: mapped + mebibytes(&machine, &["Shmem"]) + kernel, kernel })
    }

    pub async fn metrics(&self) -> Result<Metrics> {
        Metrics::fetch(METRICS).await
    }

    /// The API does not tell, so this looks whose tap a MiB passes through.
    pub async fn hypervisor_of(&self, sandbox: &Sandbox) -> Result<Hypervisor> {
        let sent = |pid: u32| {
            let devices = fs::read_to_string(format!("/proc/{pid}/net/dev")).ok()?;
            let tap = devices.lines().find(|line| line.trim_start().starts_with(TAP_NAME))?;
            tap.split_once(':')?.1.split_whitespace().nth(8)?.parse::<usize>().ok()
        };
        let before = Vec::from_iter(self.processes().into_keys().map(|pid| (pid, sent(pid))));
        sandbox.run(&["wc", "-c"], vec![0; MIB]).await?;
        let found = before.into_iter().find(|&(pid, before)| {
            before.zip(sent(pid)).is_some_and(|(before, after)| after >= before + MIB)
        });
        Ok(Hypervisor(found.context("no hypervisor carries the sandbox's traffic")?.0))
    }
}

pub struct Hypervisor(u32);

impl Hypervisor {
    pub fn namespace(&self) -> String {
        format!("/proc/{}/ns/net", self.0)
    }

    /// In MiB. It holds every page that the guest has written.
    pub fn private_memory(&self) -> Result<f64> {
        Ok(mebibytes(&rollup(self.0)?, &["Pss_Anon"]))
    }

    /// Raw TCP to the guest.
    pub async fn connect(&self, port: u16) -> Result<TcpStream> {
        let namespace = File::open(self.namespace())?;
        let inside = thread::spawn(move || {
            setns(namespace, CloneFlags::CLONE_NEWNET)?;
            TcpSocket::new_v4()
        });
        let socket = inside.join().map_err(|_| anyhow!("a thread panicked"))??;
        socket.set_nodelay(true)?;
        Ok(socket.connect((GUEST_ADDRESS, port).into()).await?)
    }
}

/// A shared page is divided among its users.
fn mapped_memory(pid: u32) -> Result<f64> {
    Ok(mebibytes(&rollup(pid)?, &["Pss_Anon", "Pss_File"]))
}

fn rollup(pid: u32) -> Result<String> {
    Ok(fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?)
}

fn mebibytes(text: &str, fields: &[&str]) -> f64 {
    let lines = text.lines().filter_map(|line| line.split_once(':'));
    let sizes = lines.filter(|(name, _)| fields.contains(name));
    sizes
        .filter_map(|(_, size)| size.trim_end_matches("kB").trim().parse::<f64>().ok())
        .sum::<f64>()
        / 1024.0
}
