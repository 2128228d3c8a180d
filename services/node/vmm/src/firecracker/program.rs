//! Finds Firecracker and starts it under its jailer.

use std::ffi::OsStr;
use std::fs::{self, OpenOptions};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::Firecracker;
use super::api::{Api, Put};
use super::cgroup::Hierarchy;
use crate::error::{Context, Error, Result, needs, require};
use crate::hypervisor::START_DEADLINE;
use crate::jail::{self, Jail};
use crate::launcher::{Version, version_of};
use crate::process::Process;

const OLDEST: Version = [1, 12, 0];
/// Before this version, the Diff snapshots of larger guests are corrupt.
const LARGE_DIFFS_FIXED: Version = [1, 15, 0];
const LARGEST_SAFE_MIB: u32 = 3 << 10;
const FREE_PAGE_REPORTING: Version = [1, 14, 0];

pub struct Program {
    firecracker: PathBuf,
    jailer: PathBuf,
    hierarchy: Hierarchy,
    pub version: Version,
}

impl Program {
    pub fn find(assets: &Path) -> Result<Self> {
        let firecracker = require(assets.join("firecracker"), "run `make assets`")?;
        // The jailer names its jails after the file that a link leads to.
        let firecracker = fs::canonicalize(&firecracker).at("resolve", &firecracker)?;
        let jailer = require(assets.join("jailer"), "run `make assets`")?;
        let kvm = require("/dev/kvm".into(), "Firecracker needs hardware virtualization")?;
        let opened = OpenOptions::new().read(true).write(true).open(&kvm);
        opened.at("open", &kvm).map_err(needs("access to the device"))?;
        let hierarchy = Hierarchy::find()?;
        hierarchy.sweep();
        Ok(Self { version: version_of(&firecracker, OLDEST)?, firecracker, jailer, hierarchy })
    }

    /// The directory in which the jailer expects its jails.
    pub fn name(&self) -> &OsStr {
        self.firecracker.file_name().unwrap_or_default()
    }

    pub fn check_memory(&self, memory_mib: u32) -> Result<()> {
        if self.version < LARGE_DIFFS_FIXED && memory_mib > LARGEST_SAFE_MIB {
            return Err(Error::Size(format!(
                "more than {LARGEST_SAFE_MIB} MiB of memory needs Firecracker 1.15 or later"
            )));
        }
        Ok(())
    }

    pub async fn spawn(&self, jail: &Jail) -> Result<Firecracker> {
        let cgroup = self.hierarchy.cgroup(&jail.id, jail.site.config.capture_budget_bytes);
        let uid = jail.uid.to_string();
        let mut command = Command::new(&self.jailer);
        command.args(["--id", &jail.id, "--uid", &uid, "--gid", &uid]);
        command.arg("--exec-file").arg(&self.firecracker);
        command.arg("--chroot-base-dir").arg(&jail.site.directory.0);
        command.args(cgroup.jailer_arguments()).args(["--", "--api-sock", jail::SOCKET]);
        let mut process = jail.start(|_| Process::spawn(command)).await?;
        let outcome = timeout(START_DEADLINE, connect(&mut process, &jail.root)).await;
        let api = process.explain("starting", START_DEADLINE, outcome.ok()).await?;
        let takes_free_pages = self.version >= FREE_PAGE_REPORTING;
        Ok(Firecracker { process, cgroup, api, takes_free_pages, dirty_set_lost: false })
    }
}

/// Firecracker logs a line once it listens, so each piece of output is a reason to try.
async fn connect(process: &mut Process, root: &Path) -> Result<Api> {
    loop {
        let output = process.console.changed().await;
        match UnixStream::connect(root.join(jail::SOCKET)).await {
            Ok(stream) => {
                let mut api = Api::new(stream);
                // A log of requests would crowd the guest's words out of the console's tail.
                let quiet = Put("/logger", json!({ "level": "Warning" }));
                return api.call(quiet).await.map(|()| api);
            }
            Err(error) if output.is_err() => return Err(Error::Connection(error)),
            Err(_) => {}
        }
    }
}

/// Guests see the host's processor, so a snapshot needs the same model and features.
pub fn cpu_digest() -> Result<String> {
    let info = fs::read_to_string("/proc/cpuinfo").context("read /proc/cpuinfo")?;
    let matters = |line: &&str| {
        let name = line.split(':').next().unwrap_or_default().trim();
        ["vendor_id", "cpu family", "model", "flags"].contains(&name)
    };
    let first: String = info.lines().take_while(|line| !line.is_empty()).filter(matters).collect();
    Ok(format!("{:016x}", xxhash_rust::xxh3::xxh3_64(first.as_bytes())))
}
