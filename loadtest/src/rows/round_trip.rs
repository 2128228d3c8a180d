//! A command's round trip with envd on the host, so that no guest's slowness hides the path's.
//!
//! That envd takes the guest's address in a real sandbox's network namespace, where the node
//! finds it.

use std::{
    env, fs,
    path::PathBuf,
    process::{self, Stdio},
};

use anyhow::{Context, Result, ensure};
use coppice_bench::{row::Row, samples::timed};
use coppice_client::Sandbox;
use coppice_proto::guest::{ENVD_PORT, GUEST_ADDRESS};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use crate::{
    host::Hypervisor,
    reference::envd::Envd,
    worker::{Bench, CannotRun, Cost},
    workload::Shell,
};

pub fn rows() -> Vec<Row> {
    let whole = Row::new("trip", "command through gateway and node, envd on the host");
    let direct = Row::new("trip.envd", "command straight to that envd");
    vec![
        whole.beside("straight to envd", "trip.envd").at_most(1.5),
        direct.beside("spawn and wait", "trip.spawn").at_most(1.5),
    ]
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let (server, cgroup) = (bench.server()?, Cgroup::new()?);
    let sandbox = bench.create().await?;
    let hypervisor = server.hypervisor_of(&sandbox).await?;
    // The guest resets the node's connection, so that the node's next call dials again.
    Envd::over(hypervisor.connect(ENVD_PORT)).await?.handshake().await?;
    let mut envd = start_envd(&hypervisor, &cgroup).await?;
    let outcome = compare(bench, &sandbox, &hypervisor).await;
    envd.kill().await?;
    outcome
}

async fn compare(bench: &Bench, sandbox: &Sandbox, hypervisor: &Hypervisor) -> Result<()> {
    let direct = Envd::over(hypervisor.connect(ENVD_PORT)).await?;
    bench.settle().await;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let same_kernel = format!("grep -q {} /proc/sys/kernel/random/boot_id", boot.trim());
    sandbox.sh(&same_kernel).await.context("the node does not reach envd on the host")?;

    let bare = async || {
        let mut command = process::Command::new("/usr/bin/true");
        ensure!(command.env_clear().status()?.success(), "`true` failed");
        Ok(())
    };
    let round = async || {
        let whole = timed(sandbox.first_command()).await?;
        Ok([whole, timed(direct.first_command()).await?, timed(bare()).await?])
    };
    bench.sample(["trip", "trip.envd", "trip.spawn"], Cost::Slight, round).await
}

async fn start_envd(hypervisor: &Hypervisor, cgroup: &Cgroup) -> Result<Child> {
    let script = format!(
        "ip address add {GUEST_ADDRESS}/32 dev lo
        mount --bind \"$1\" /sys/fs/cgroup
        exec setpriv --pdeathsig KILL \"$2\" envd"
    );
    let mut envd = Command::new("nsenter")
        .arg(format!("--net={}", hypervisor.namespace()))
        .args(["unshare", "--mount", "sh", "-ec", &script, "-"])
        .args([&cgroup.0, &env::current_exe()?])
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    envd.stdout.as_mut().context("no pipe")?.read_u8().await.context("envd did not start")?;
    Ok(envd)
}

/// envd takes it for the root, and makes its commands' cgroups in it.
struct Cgroup(PathBuf);

impl Cgroup {
    fn new() -> Result<Self> {
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        let mut mounts = mounts.lines().map(|line| Vec::from_iter(line.split(' ')));
        let unified = mounts.find(|fields| fields.get(2) == Some(&"cgroup2"));
        let root = unified.ok_or(CannotRun("envd needs cgroup2 to be mounted"))?[1];
        let path = PathBuf::from(format!("{root}/coppice-bench-{}", process::id()));
        fs::create_dir(&path).with_context(|| format!("cannot make {}", path.display()))?;
        Ok(Self(path))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let _ = fs::remove_dir(entry.path());
        }
        let _ = fs::remove_dir(&self.0);
    }
}
