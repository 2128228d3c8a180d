//! The guest's mount table.

use std::{
    env, fs, io,
    os::unix::fs::{chroot, symlink},
    path::Path,
};

use nix::mount::{MsFlags, mount};

use crate::errors::Explain;

pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";

const DISK: &str = "/dev/vda";
const NEW_ROOT: &str = "/disk";
const PLAIN: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);
const INERT: MsFlags = PLAIN.union(MsFlags::MS_NOEXEC);
const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

pub fn kernel_filesystems() -> io::Result<()> {
    attach("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "")?;
    attach("proc", "/proc", "proc", INERT, "")
}

pub fn switch_to_disk(builder: bool) -> io::Result<()> {
    let flags = MsFlags::MS_NOATIME | if builder { INERT } else { MsFlags::empty() };
    // Zeroing inode tables in the background would fill every capture with needless blocks.
    attach(DISK, NEW_ROOT, "ext4", flags, "noinit_itable")?;
    env::set_current_dir(NEW_ROOT)?;
    // A bare chroot would not do: the kernel refuses user namespaces inside one.
    mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>).doing("moving the root")?;
    chroot(".")?;
    env::set_current_dir("/")
}

pub fn sandbox_filesystems() -> io::Result<()> {
    kernel_filesystems()?;
    attach("sysfs", "/sys", "sysfs", INERT, "")?;
    attach("cgroup2", CGROUP_ROOT, "cgroup2", INERT, "")?;
    let terminals = MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
    attach("devpts", "/dev/pts", "devpts", terminals, "gid=5,mode=620,ptmxmode=666")?;
    attach("shm", "/dev/shm", "tmpfs", PLAIN, "mode=1777")?;
    attach("mqueue", "/dev/mqueue", "mqueue", INERT, "")?;
    for (link, target) in DEVICE_LINKS {
        symlink(target, link).doing(link)?;
    }
    fs::write(Path::new(CGROUP_ROOT).join("cgroup.subtree_control"), "+memory")
        .doing("enabling the memory controller")
}

fn attach(source: &str, target: &str, kind: &str, flags: MsFlags, options: &str) -> io::Result<()> {
    super::etc::ensure_directory(target, 0o755)?;
    mount(Some(source), target, Some(kind), flags, Some(options))
        .doing(format_args!("mounting {source} on {target}"))
}
