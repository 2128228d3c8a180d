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
    findings.push(("a hypervisor", any_hypervisor(options)));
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
        // Choosing Firecracker by itself, it has just booted one.
        let booted =
            settings.firecracker.is_none() && launcher.platform().hypervisor == "firecracker";
        if !booted {
            hypervisor::probe(&launcher).await?;
        }
        anyhow::Ok(hypervisor::describe(&launcher.platform(), &reason))
    });
    let chosen = chosen.map_err(|error| {
        println!("FAILED  a guest's boot: {error:#}");
        anyhow!(
            "this machine cannot run sandboxes yet. Its kernel needs network namespaces and \
             nft_tproxy, and for Firecracker a KVM backed by hardware, and cgroups"
        )
    })?;
    println!("ok      a guest boots on {chosen}");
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
    let remedy = format!("run `modprobe {module}`, or give the container this device");
    opened.map(drop).with_context(|| format!("cannot open {path}; {remedy}"))
}

/// Only a boot tells whether it works, but this much shows while other things are missing.
fn any_hypervisor(options: &Options) -> Result<()> {
    let kvm = "for Firecracker, enable virtualization in the firmware and `modprobe kvm_intel` or `kvm_amd`";
    let qemu =
        "for QEMU, install qemu-system-x86 8.2 or later (on Debian 12, from bookworm-backports)";
    let has_kvm = Path::new("/dev/kvm").exists();
    let has_qemu = Command::new("qemu-system-x86_64").arg("--version").output().is_ok();
    match options.hypervisor {
        HypervisorChoice::Firecracker => ensure!(has_kvm, "there is no /dev/kvm; {kvm}"),
        HypervisorChoice::Qemu => ensure!(has_qemu, "QEMU is missing; {qemu}"),
        HypervisorChoice::Auto => ensure!(has_kvm || has_qemu, "there is none; {kvm}; {qemu}"),
    }
    Ok(())
}

fn mke2fs() -> Result<()> {
    let ran = Command::new("mke2fs").arg("-V").stderr(Stdio::null()).status();
    ran.map(drop).context("cannot run mke2fs; install e2fsprogs")
}

fn assets(options: &Options) -> Result<()> {
    let assets = options.assets()?;
    for path in ["vmlinux", "initramfs.cpio"].map(|name| assets.join(name)) {
        let remedy = "run `make build` or `coppice-assets`, or set `assets`";
        File::open(&path).with_context(|| format!("cannot open {}; {remedy}", path.display()))?;
    }
    Ok(())
}
