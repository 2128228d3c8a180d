//! The view of the machine that a node's processes share. Its mounts are invisible to the host, and
//! vanish with the last of them however that ends.

use std::{
    env,
    fs::{self, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use anyhow::{Context, Result};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, setns, unshare},
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        stat::{Mode, umask},
    },
};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;

/// In the data directory. A keeper locks it, and writes its process id there.
const KEEPER_LOCK: &str = "keeper.lock";
const RUN: &str = "/run/coppice";
pub const FILES: &str = "/run/coppice/files";
pub const JAILS: &str = "/run/coppice/jails";
pub const DISK_SOCKET: &str = "/run/coppice/sockets/disk";
pub const SNAPSHOTD_SOCKET: &str = "/run/coppice/sockets/snapshotd";
pub const KEEPER_SOCKET: &str = "/run/coppice/sockets/keeper";
pub const METRICS_SOCKET: &str = "/run/coppice/sockets/metrics";
const SOCKETS: &str = "/run/coppice/sockets";

/// Joins the keeper that an earlier run left, if there is one. Call it before any thread starts,
/// since only the calling thread moves.
pub fn isolate(data_dir: &Path) -> Result<()> {
    let Some(namespace) = keepers_namespace(data_dir) else { return isolate_anew() };
    let directory = env::current_dir()?;
    setns(namespace, CloneFlags::CLONE_NEWNS).context("joining the running keeper")?;
    env::set_current_dir(directory)?;
    umask(Mode::from_bits_truncate(0o022));
    raise_open_files()
}

fn keepers_namespace(data_dir: &Path) -> Option<File> {
    let lock = File::open(data_dir.join(KEEPER_LOCK)).ok()?;
    lock.try_lock_shared().err()?;
    let pid: u32 = io::read_to_string(lock).ok()?.parse().ok()?;
    File::open(format!("/proc/{pid}/ns/mnt")).ok()
}

pub fn keeper_lock(data_dir: &Path) -> Result<File> {
    let path = data_dir.join(KEEPER_LOCK);
    let lock = File::options().create(true).append(true).open(&path);
    lock.with_context(|| format!("opening {}", path.display()))
}

pub fn isolate_anew() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)
        .context("cannot make a mount namespace; run as root, with CAP_SYS_ADMIN")?;
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)
        .context("detaching mounts")?;
    umask(Mode::from_bits_truncate(0o022));
    fs::create_dir_all(RUN).with_context(|| format!("creating {RUN}"))?;
    mount_tmpfs(RUN)?;
    fs::create_dir(FILES)?;
    fs::create_dir(JAILS)?;
    create_private_directory(SOCKETS.as_ref())?;
    raise_open_files()
}

/// Drops whatever a killed keeper left there.
pub fn empty_jails() -> Result<()> {
    let _ = umount2(JAILS, MntFlags::MNT_DETACH);
    mount_tmpfs(JAILS)
}

fn mount_tmpfs(path: &str) -> Result<()> {
    // Holes in a memory diff carry meaning, and huge pages would fill them in.
    mount(Some("coppice"), path, Some("tmpfs"), MsFlags::MS_NOSUID, Some("mode=755,huge=never"))
        .with_context(|| format!("mounting a tmpfs on {path}"))
}

/// A process that was killed leaves its socket behind.
pub fn listen(socket: &str) -> io::Result<UnixListenerStream> {
    let _ = fs::remove_file(socket);
    UnixListener::bind(socket).map(UnixListenerStream::new)
}

pub fn raise_open_files() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).context("raising the limit on open files")
}

pub fn create_private_directory(path: &Path) -> Result<()> {
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.with_context(|| format!("creating {}", path.display()))
}
