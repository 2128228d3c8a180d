//! What a server holds on the host, read from `/proc`, so that a leak shows as a difference.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    /// Tells it from a later process with the same id.
    started: String,
}

impl Process {
    /// The process, its parent and its state.
    fn read(pid: u32) -> Option<(Self, u32, String)> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, fields) = stat.split_once(" (")?.1.rsplit_once(") ")?;
        let fields: Vec<_> = fields.split(' ').collect();
        let process = Self { pid, name: name.into(), started: fields[19].into() };
        Some((process, fields[1].parse().ok()?, fields[0].into()))
    }

    pub fn is_running(&self) -> bool {
        Self::read(self.pid)
            .is_some_and(|(now, _, state)| now.started == self.started && state != "Z")
    }

    pub fn is_hypervisor(&self) -> bool {
        ["qemu", "firecracker", "jailer"].iter().any(|name| self.name.starts_with(name))
    }

    /// Its resident memory that no file backs.
    pub fn anonymous_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        line.and_then(|line| line.trim_end_matches("kB").trim().parse().ok()).unwrap_or(0) << 10
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// The server and all its descendants, zombies included.
    pub processes: Vec<Process>,
    /// Mount points in the server's mount namespace, below its own directories.
    pub mounts: BTreeSet<String>,
    /// How often each namespace, device and file is open. Sockets and pipes come and go with
    /// connections, and are left out.
    pub open: BTreeMap<String, usize>,
    /// Everything in the data directory and the runtime directory.
    pub files: BTreeSet<PathBuf>,
}

impl Footprint {
    pub(crate) fn of(server: u32, data_dir: &Path) -> Self {
        let mut processes = family(server);
        // A keeper that an earlier server started is no child of this one.
        let keeper = fs::read_to_string(data_dir.join("keeper.lock")).ok();
        if let Some(keeper) = keeper.and_then(|pid| pid.parse().ok())
            && !processes.iter().any(|process| process.pid == keeper)
        {
            processes.extend(family(keeper));
        }
        let mut open = BTreeMap::new();
        let descriptors =
            processes.iter().flat_map(|process| entries(format!("/proc/{}/fd", process.pid)));
        for target in descriptors.filter_map(|descriptor| fs::read_link(descriptor).ok()) {
            let mut target = target.to_string_lossy().into_owned();
            // A spare ublk device is replaced by one with another number, so only their count tells.
            if target.starts_with("/dev/ublk") {
                target.retain(|character| !character.is_ascii_digit());
            }
            if !target.starts_with("socket:") && !target.starts_with("pipe:") {
                *open.entry(target).or_default() += 1;
            }
        }
        let mounts = fs::read_to_string(format!("/proc/{server}/mounts")).unwrap_or_default();
        let mounts = mounts
            .lines()
            .filter_map(|line| line.split(' ').nth(1))
            .filter(|point| {
                point.starts_with("/run/coppice") || Path::new(point).starts_with(data_dir)
            })
            .map(Into::into)
            .collect();
        let mut files = BTreeSet::new();
        walk(data_dir, &mut files);
        walk(format!("/proc/{server}/root/run/coppice").as_ref(), &mut files);
        Self { processes, mounts, open, files }
    }

    pub fn hypervisors(&self) -> Vec<&Process> {
        self.processes.iter().filter(|process| process.is_hypervisor()).collect()
    }

    /// The anonymous memory of all its processes but the hypervisors.
    pub fn service_memory(&self) -> u64 {
        self.processes.iter().filter(|it| !it.is_hypervisor()).map(Process::anonymous_bytes).sum()
    }

    /// What this holds and `earlier` did not, one line each.
    pub fn beyond(&self, earlier: &Self) -> Vec<String> {
        let processes =
            self.processes.iter().filter(|process| !earlier.processes.contains(process));
        let open = self.open.iter().filter(|&(name, count)| earlier.open.get(name) < Some(count));
        (processes.map(|process| format!("process {} ({})", process.pid, process.name)))
            .chain(self.mounts.difference(&earlier.mounts).map(|point| format!("mount {point}")))
            .chain(open.map(|(name, count)| format!("open {name} ({count} times)")))
            .chain(
                self.files
                    .difference(&earlier.files)
                    .map(|file| format!("file {}", file.display())),
            )
            .collect()
    }
}

fn family(ancestor: u32) -> Vec<Process> {
    let pids = entries("/proc").filter_map(|entry| entry.file_name()?.to_str()?.parse().ok());
    let all: Vec<_> = pids.filter_map(Process::read).collect();
    let mut family = Vec::new();
    let mut pending = vec![ancestor];
    while let Some(next) = pending.pop() {
        for (process, parent, _) in &all {
            if process.pid == next {
                family.push(process.clone());
            } else if *parent == next {
                pending.push(process.pid);
            }
        }
    }
    family
}

fn walk(directory: &Path, found: &mut BTreeSet<PathBuf>) {
    for entry in entries(directory) {
        if entry.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            walk(&entry, found);
        }
        found.insert(entry);
    }
}

/// Empty if the directory has just gone.
fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}
