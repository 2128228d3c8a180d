//! What the machine must have, found out before anything depends on it.

use std::{
    fs::File,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::runtime::Runtime;

use crate::{HypervisorChoice, Options, child::Settings, hypervisor, isolation};

/// Fails with the first thing missing.
pub fn require(options: &Options) -> Result<()> {
    needs(options).into_iter().try_for_each(|(_, found)| found)
}

/// Prints a line for each need, met or not.
pub fn report(options: &Options) -> Result<()> {
    let mut findings = vec![("privileges", isolation::isolate_anew())];
    findings.extend(needs(options));
    for (need, found) in &findings {
        match found {
            Ok(()) => println!("ok      {need}"),
            Err(error) => println!("FAILED  {need}: {error:#}"),
        }
    }
    ensure!(
        findings.iter().all(|(_, found)| found.is_ok()),
        "this machine cannot run sandboxes yet"
    );

    let scratch = Path::new(isolation::JAILS).with_file_name("scratch");
    isolation::create_private_directory(&scratch)?;
    let chosen = Runtime::new()?.block_on(async {
        let settings = Settings::new(options, scratch, Default::default())?;
        let (launcher, reason) = hypervisor::choose(&settings).await?;
        if matches!(options.hypervisor, HypervisorChoice::Firecracker) {
            let probed = hypervisor::probe(&launcher).await;
            probed.map_err(|error| anyhow!("Firecracker cannot run here: {error}"))?;
        }
        anyhow::Ok(hypervisor::describe(&launcher.platform(), &reason))
    })?;
    println!("ok      hypervisor: {chosen}");
    println!("ok      disks: {}", options.front_end());
    Ok(())
}

fn needs(options: &Options) -> [(&'static str, Result<()>); 4] {
    [
        ("/dev/fuse", device("/dev/fuse", "fuse")),
        ("/dev/net/tun", device("/dev/net/tun", "tun")),
        ("mke2fs", mke2fs()),
        ("guest assets", assets(options)),
    ]
}

fn device(path: &str, module: &str) -> Result<()> {
    let opened = File::options().read(true).write(true).open(path);
    opened.map(drop).with_context(|| format!("cannot open {path}, of the kernel module {module}"))
}

fn mke2fs() -> Result<()> {
    let ran = Command::new("mke2fs").arg("-V").stderr(Stdio::null()).status();
    ran.map(drop).context("cannot run mke2fs; install e2fsprogs")
}

fn assets(options: &Options) -> Result<()> {
    let assets = options.assets()?;
    for path in ["vmlinux", "initramfs.cpio"].map(|name| assets.join(name)) {
        let remedy = "run `make build`, or set `assets`";
        File::open(&path).with_context(|| format!("cannot open {}; {remedy}", path.display()))?;
    }
    Ok(())
}
