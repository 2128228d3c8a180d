//! Fills a node's filesystems, by shrinking each to what it holds.

use std::{fs, path::Path, process::Command};

use coppice_test_servers::output;
use coppice_tests::{Cluster, Party};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::statvfs::statvfs,
};

use super::{Nemesis, fault::Undo};

#[derive(Clone, Copy, Debug)]
pub enum Space {
    Disk,
    /// The jails, and the memory diffs.
    Tmpfs,
}

/// What this thread mounts from now on vanishes with it and its children.
pub fn private_mounts() {
    unshare(CloneFlags::CLONE_NEWNS).expect("these tests need root");
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none).expect("detaching mounts");
}

/// It becomes a new node, which writes only to filesystems of its own. The data directory itself
/// stays where it is, since the keeper ends when that is removed.
pub fn give_disk(cluster: &Cluster, node: Party) {
    let (data, tmpfs) = (cluster.daemon(node).directory().join("data"), Some("tmpfs"));
    for directory in ["cache", "events", "spill"].map(|name| data.join(name)) {
        let options = Some("size=4g,mode=700,huge=never");
        mount(tmpfs, &directory, tmpfs, MsFlags::empty(), options).expect("mounting a node's disk");
    }
}

impl Nemesis {
    pub(super) fn fill(&self, space: Space, node: Party) -> Undo {
        let daemon = self.cluster.daemon(node);
        let (pid, data) = (daemon.pid(), daemon.directory().join("data"));
        let mounts = fs::read_to_string(format!("/proc/{pid}/mounts")).expect("a node's mounts");
        let is_chosen = |point: &str| match space {
            Space::Disk => Path::new(point).starts_with(&data),
            Space::Tmpfs => point.starts_with("/run/coppice/jails"),
        };
        let mut sizes = Vec::new();
        for line in mounts.lines() {
            if let [_, point, "tmpfs", ..] = line.split(' ').collect::<Vec<_>>()[..]
                && is_chosen(point)
            {
                // It cannot shrink below what it holds, which may have grown since the look.
                let size = (0..20).find_map(|_| resize(pid, point, None));
                sizes.extend(size.map(|size| (point.to_owned(), size)));
            }
        }
        // One is gone if the keeper was replaced meanwhile.
        Box::new(move |_| sizes.iter().rev().for_each(|it| _ = resize(pid, &it.0, Some(it.1))))
    }
}

/// To what it holds, if no size is given. Returns the size that it had.
fn resize(pid: u32, point: &str, bytes: Option<u64>) -> Option<u64> {
    let before = statvfs(format!("/proc/{pid}/root{point}").as_str()).ok()?;
    let held = (before.blocks() - before.blocks_free()).max(1) * before.block_size();
    let options = format!("remount,size={}", bytes.unwrap_or(held));
    let mut mount = Command::new("nsenter");
    output(mount.args(["-m", "-t", &pid.to_string(), "mount", "-o", &options, point])).ok()?;
    Some(before.blocks() * before.block_size())
}
