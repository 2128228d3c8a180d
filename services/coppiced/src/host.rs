//! This process's own view of the machine. Its mounts are invisible to the host, and vanish with
//! the process however it ends.

use std::{fs, os::unix::fs::DirBuilderExt, path::Path};

use anyhow::{Context, Result};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        stat::{Mode, umask},
    },
};

const RUN: &str = "/run/coppice";
pub const FILES: &str = "/run/coppice/files";
pub const JAILS: &str = "/run/coppice/jails";
pub const DISK_SOCKET: &str = "/run/coppice/sockets/disk";
pub const SNAPSHOTD_SOCKET: &str = "/run/coppice/sockets/snapshotd";
const SOCKETS: &str = "/run/coppice/sockets";

/// Call it before any thread starts, since only the calling thread moves.
pub fn isolate() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)
        .context("cannot make a mount namespace; run as root, with CAP_SYS_ADMIN")?;
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)
        .context("detaching mounts")?;
    umask(Mode::from_bits_truncate(0o022));
    fs::create_dir_all(RUN).with_context(|| format!("creating {RUN}"))?;
    // Holes in a memory diff carry meaning, and huge pages would fill them in.
    mount(Some("coppice"), RUN, Some("tmpfs"), MsFlags::MS_NOSUID, Some("mode=755,huge=never"))
        .with_context(|| format!("mounting a tmpfs on {RUN}"))?;
    fs::create_dir(FILES)?;
    fs::create_dir(JAILS)?;
    create_private_directory(SOCKETS.as_ref())?;

    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).context("raising the limit on open files")
}

pub fn create_private_directory(path: &Path) -> Result<()> {
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.with_context(|| format!("creating {}", path.display()))
}
