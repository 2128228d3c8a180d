//! The cgroup that the jailer makes for each VM, and leaves to us to size and remove.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Machine;
use crate::error::{Context, Error, Result};
use crate::jail::report_removal;

const PARENT: &str = "coppice";
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
/// Firecracker itself, its copy of its program, and the kernel's tables for a small guest.
const OVERHEAD_BYTES: u64 = 128 << 20;
const PERIOD_MICROSECONDS: u32 = 100_000;
/// A thread for each of at most 32 CPUs, and a few for the rest.
const MAX_THREADS: u32 = 64;

/// Where this host keeps the controllers.
#[derive(Clone)]
pub struct Hierarchy {
    unified: bool,
    /// Our parent cgroup for each of `CONTROLLERS`.
    parents: [PathBuf; 3],
}

impl Hierarchy {
    pub fn find() -> Result<Self> {
        let mounts = fs::read_to_string("/proc/self/mounts").context("list the mounts")?;
        let controllers = |path: &Path| fs::read_to_string(path.join("cgroup.controllers")).ok();
        Self::among(&mounts, controllers).ok_or_else(|| {
            Error::Unsupported(
                "the jailer needs the memory, cpu and pids cgroup controllers".into(),
            )
        })
    }

    fn among(mounts: &str, controllers: impl Fn(&Path) -> Option<String>) -> Option<Self> {
        let find = |unified: bool, controller: &str| {
            mounts.lines().find_map(|line| {
                let [_, path, kind, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
                    return None;
                };
                let offered = match (kind, unified) {
                    ("cgroup2", true) => controllers(path.as_ref())?,
                    ("cgroup", false) => options.into(),
                    _ => return None,
                };
                let found = offered.split([' ', ',', '\n']).any(|name| name == controller);
                found.then(|| Path::new(path).join(PARENT))
            })
        };
        [true, false].into_iter().find_map(|unified| {
            let [memory, cpu, pids] = CONTROLLERS.map(|controller| find(unified, controller));
            Some(Self { unified, parents: [memory?, cpu?, pids?] })
        })
    }

    /// Removes the cgroups of nodes that were killed. A jail's id starts with its node's pid.
    pub fn sweep(&self) {
        for entry in self.parents.iter().flat_map(fs::read_dir).flatten().flatten() {
            if let Some((pid, _)) = entry.file_name().to_string_lossy().split_once('-')
                && !Path::new("/proc").join(pid).exists()
            {
                // The kernel refuses if it is in use after all.
                let _ = fs::remove_dir(entry.path());
            }
        }
    }

    pub fn cgroup(&self, id: &str, capture_budget_bytes: u64) -> Cgroup {
        let directories = self.parents.clone().map(|parent| parent.join(id));
        Cgroup { unified: self.unified, directories, capture_budget_bytes }
    }
}

/// Drop it after its process has ended.
pub struct Cgroup {
    unified: bool,
    directories: [PathBuf; 3],
    capture_budget_bytes: u64,
}

impl Cgroup {
    /// Makes the jailer create this cgroup, with the limits of a process that has no guest yet.
    pub fn jailer_arguments(&self) -> Vec<String> {
        let version = if self.unified { 2 } else { 1 };
        let mut arguments = vec!["--cgroup-version".into(), version.to_string()];
        arguments.extend(["--parent-cgroup".into(), PARENT.into()]);
        for (file, value) in self.limits(0, 0) {
            arguments.extend(["--cgroup".into(), format!("{file}={value}")]);
        }
        arguments
    }

    pub fn fit(&self, machine: &Machine) -> Result<()> {
        let limits = self.limits(machine.cpus, machine.memory_bytes());
        self.directories.iter().zip(limits).try_for_each(|(directory, (file, value))| {
            let path = directory.join(file);
            fs::write(&path, value).at("write", &path)
        })
    }

    /// One for each of `CONTROLLERS`.
    fn limits(&self, cpus: u32, guest_bytes: u64) -> [(&'static str, String); 3] {
        // Diffs on tmpfs are charged to their writer, and page tables grow with the guest.
        let bytes = (guest_bytes + guest_bytes / 64 + OVERHEAD_BYTES)
            .saturating_add(self.capture_budget_bytes)
            .to_string();
        // One more for the thread that runs the devices.
        let quota = (cpus + 1) * PERIOD_MICROSECONDS;
        let threads = ("pids.max", MAX_THREADS.to_string());
        if self.unified {
            [("memory.max", bytes), ("cpu.max", quota.to_string()), threads]
        } else {
            [("memory.limit_in_bytes", bytes), ("cpu.cfs_quota_us", quota.to_string()), threads]
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for directory in &self.directories {
            report_removal(directory, fs::remove_dir(directory));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HYBRID: &str = "cgroup2 /c/unified cgroup2 rw 0 0\n\
        cgroup /c/cpuset cgroup rw,cpuset 0 0\n\
        cgroup /c/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0\n\
        cgroup /c/memory cgroup rw,memory 0 0\n\
        cgroup /c/pids cgroup rw,pids 0 0\n";

    #[test]
    fn the_version_that_holds_the_controllers_is_chosen() {
        let old = Hierarchy::among(HYBRID, |_| Some("\n".into())).unwrap();
        assert!(!old.unified);
        assert_eq!(old.parents[1], Path::new("/c/cpu,cpuacct/coppice"));
        let new = Hierarchy::among(HYBRID, |_| Some("cpu io memory pids\n".into())).unwrap();
        assert!(new.unified);
        assert!(Hierarchy::among("cgroup2 /c cgroup2 rw 0 0", |_| Some("cpu\n".into())).is_none());
    }
}
