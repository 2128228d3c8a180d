//! The guest's kernel: its files and its command line.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use xxhash_rust::xxh3::Xxh3;

use crate::error::{Context, Result, require};

pub const IMAGE: &str = "vmlinux";
pub const INITRAMFS: &str = "initramfs.cpio";

const ARGUMENTS: &[&str] = &[
    // Each byte on the console is an exit to the hypervisor.
    "console=ttyS0 quiet 8250.nr_uarts=1",
    // A panic reboots at once, and a reboot ends the hypervisor.
    "panic=-1",
    // The time stamp counter is saved with the guest, so its monotonic clock skips a pause.
    "no-kvmclock tsc=reliable no_timer_check",
    // No search for hardware that is not there, and no self-tests.
    "pci=off i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd swiotlb=noforce",
    "initcall_blacklist=cmos_init cryptomgr.notests rcupdate.rcu_expedited=1",
    // These would defend the guest only from itself. The host has its own.
    "mitigations=off audit=0",
    // The other security modules have no policy here, and would only slow each system call.
    "lsm=landlock,yama",
    // Every page that the guest touches for no reason is a page to copy and to store.
    "init_on_alloc=0 transparent_hugepage=madvise page_alloc.shuffle=0",
    "sysctl.vm.compaction_proactiveness=0 sysctl.vm.stat_interval=10",
    // A stall is the host's doing: a slow disk, or a busy machine.
    "nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
];

/// Takes a moment: the guest has no timer to calibrate its clock against, so we measure for it.
pub fn arguments() -> Result<String> {
    let (start_ticks, start) = read_clocks()?;
    std::thread::sleep(Duration::from_millis(20));
    let (end_ticks, end) = read_clocks()?;
    let khz =
        u128::from(end_ticks.wrapping_sub(start_ticks)) * 1_000_000 / (end - start).as_nanos();
    Ok(format!("{} tsc_early_khz={khz}", ARGUMENTS.join(" ")))
}

/// The time stamp counter and the time, from the least disturbed of several tries.
fn read_clocks() -> Result<(u64, Duration)> {
    // SAFETY: every x86_64 processor has the instruction, and it touches no memory.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    let mut best = (u64::MAX, 0, Duration::ZERO);
    for _ in 0..64 {
        let before = ticks();
        let time = clock_gettime(ClockId::CLOCK_MONOTONIC_RAW).context("read the clock")?;
        let spread = ticks().wrapping_sub(before);
        best = best.min((spread, before.wrapping_add(spread / 2), time.into()));
    }
    Ok((best.1, best.2))
}

/// Copies the kernel's files to where jails can link to them, and returns their digest.
pub fn install(assets: &Path, directory: &Path) -> Result<String> {
    let mut digest = Xxh3::new();
    let mut buffer = vec![0; 1 << 20];
    for name in [IMAGE, INITRAMFS] {
        let source = require(assets.join(name), "run `make assets`")?;
        let target = directory.join(name);
        let mut copy = || {
            let (mut from, mut to) = (File::open(&source)?, File::create(&target)?);
            while let count @ 1.. = from.read(&mut buffer)? {
                digest.update(&buffer[..count]);
                to.write_all(&buffer[..count])?;
            }
            fs::set_permissions(&target, Permissions::from_mode(0o444))
        };
        copy().at("copy", &source)?;
    }
    Ok(format!("{:016x}", digest.digest()))
}
