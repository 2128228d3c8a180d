//! A cgroup for each command, which holds its whole tree however the processes detach themselves.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::io::Interest;

use crate::{descriptor, init::CGROUP_ROOT, metrics::field};

const MAX_SPARE: usize = 8;
/// How much that earlier commands left cached may count toward the next one's peak.
const MAX_LEFT_BYTES: u64 = 1 << 20;

/// Empty cgroups are used again. Making one is slow, and a removed one stays in the kernel's
/// memory for as long as any page that it read stays cached.
#[derive(Default)]
pub struct Cgroups {
    spare: Mutex<Vec<Arc<Cgroup>>>,
    made: AtomicU64,
}

pub struct Cgroup {
    path: PathBuf,
    pub directory: File,
    events: File,
    /// Absent where the memory controller is off.
    memory: Option<Memory>,
    killed: AtomicBool,
}

struct Memory {
    events: File,
    /// A write resets what this descriptor reads to the present use.
    peak: File,
}

impl Memory {
    fn open(cgroup: &Path) -> io::Result<Option<Self>> {
        let events = match File::open(cgroup.join("memory.events")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            events => events?,
        };
        let peak = File::options().read(true).write(true).open(cgroup.join("memory.peak"))?;
        Ok(Some(Self { events, peak }))
    }
}

impl Cgroups {
    pub fn take(&self) -> io::Result<Arc<Cgroup>> {
        while let Some(cgroup) = self.spare.lock().pop() {
            // Root in the guest may have removed it or moved something in.
            if cgroup.is_populated().is_ok_and(|populated| !populated) {
                return Ok(cgroup);
            }
        }
        self.make()
    }

    fn make(&self) -> io::Result<Arc<Cgroup>> {
        let path =
            Path::new(CGROUP_ROOT).join(format!("command-{}", self.made.fetch_add(1, Relaxed)));
        fs::create_dir(&path)?;
        Ok(Arc::new(Cgroup {
            directory: File::open(&path)?,
            events: File::open(path.join("cgroup.events"))?,
            memory: Memory::open(&path)?,
            killed: AtomicBool::new(false),
            path,
        }))
    }

    /// One that cannot serve again is replaced now, so that the next command need not wait for it.
    pub fn give_back(&self, cgroup: Arc<Cgroup>) {
        if self.spare.lock().len() < MAX_SPARE {
            let next = if cgroup.reset() { Ok(cgroup) } else { self.make() };
            self.spare.lock().extend(next);
        }
    }
}

impl Cgroup {
    pub fn signal(&self, signal: i32) -> io::Result<()> {
        if signal == libc::SIGKILL {
            self.killed.store(true, Relaxed);
            return fs::write(self.path.join("cgroup.kill"), "1");
        }
        for group in with_descendants(&self.path) {
            let members = fs::read_to_string(group.join("cgroup.procs"))?;
            for pid in members.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid > 1) {
                // SAFETY: it takes no pointers. It fails only if the process has just gone.
                unsafe { libc::kill(pid, signal) };
            }
        }
        Ok(())
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.memory.as_ref().is_some_and(|it| count(&it.events, "oom_kill ").unwrap_or(0) > 0)
    }

    pub fn peak_memory(&self) -> u64 {
        self.memory.as_ref().map_or(0, |it| count(&it.peak, "").unwrap_or(0))
    }

    /// The page cache that has not been used twice.
    pub fn inactive_cache(&self) -> u64 {
        let stat = fs::read_to_string(self.path.join("memory.stat")).unwrap_or_default();
        field(&stat, "inactive_file ").unwrap_or(0)
    }

    /// Frees page cache, oldest first. May wait for the disk.
    pub fn reclaim(&self, bytes: u64) -> io::Result<()> {
        fs::write(self.path.join("memory.reclaim"), format!("{bytes} swappiness=0"))
    }

    /// A spare has seen no kill of either kind. That keeps its count of them at zero, and some
    /// kernels kill whatever is later cloned into a cgroup that was once killed.
    fn reset(&self) -> bool {
        !self.killed.load(Relaxed)
            && !self.ran_out_of_memory()
            && self.memory.as_ref().is_none_or(|it| it.peak.write_at(b"0", 0).is_ok())
            && self.peak_memory() <= MAX_LEFT_BYTES
    }

    /// Also returns if the cgroup has been removed.
    pub async fn emptied(&self) -> io::Result<()> {
        if self.is_populated()? {
            let changes =
                descriptor::register(self.events.try_clone()?.into(), Interest::PRIORITY)?;
            while self.is_populated()? {
                changes.ready(Interest::PRIORITY).await?.clear_ready();
            }
        }
        Ok(())
    }

    fn is_populated(&self) -> io::Result<bool> {
        Ok(count(&self.events, "populated ")? > 0)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for group in with_descendants(&self.path).iter().rev() {
            let _ = fs::remove_dir(group);
        }
    }
}

fn count(file: &File, label: &str) -> io::Result<u64> {
    let mut text = [0; 256];
    let length = file.read_at(&mut text, 0)?;
    Ok(field(&String::from_utf8_lossy(&text[..length]), label).unwrap_or(0))
}

/// Parents come before their children.
fn with_descendants(path: &Path) -> Vec<PathBuf> {
    let mut groups = vec![path.to_owned()];
    let mut next = 0;
    while let Some(group) = groups.get(next) {
        let entries = fs::read_dir(group).into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        groups.extend(children.map(|entry| entry.path()));
        next += 1;
    }
    groups
}
