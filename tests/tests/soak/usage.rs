//! What each service holds, and how much more it may hold later.

use std::{collections::BTreeMap, fmt, fs, os::unix::fs::MetadataExt, path::Path};

use coppice_proto::internal::SandboxRecord;
use coppice_tests::{Cluster, Party};

const MIB: u64 = 1 << 20;
/// Ended sandboxes' records are kept for ten minutes, and the services mirror them.
const BYTES_PER_RECORD: u64 = 4 << 10;
/// Pools follow demand, so the number of idle VMs varies.
const DESCRIPTORS_PER_VM: u64 = 8;
const EVENT_LOG_LIMIT: u64 = 64 * MIB;

pub struct Sample {
    records: u64,
    vms: u64,
    /// By service, with a node's keeper and disk server apart.
    processes: BTreeMap<String, Usage>,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    memory: u64,
    descriptors: u64,
    disk: u64,
}

impl Sample {
    pub fn take(cluster: &Cluster) -> Self {
        let (mut processes, mut vms) = (BTreeMap::new(), 0);
        for service in Party::services() {
            let (footprint, daemon) = (cluster.footprint(service), cluster.daemon(service));
            vms += footprint.hypervisors().len() as u64;
            let data = daemon.directory().join("data");
            let bytes_in = |directory: &Path| -> u64 {
                let files = footprint.files.iter().filter(|it| it.starts_with(directory));
                files.flat_map(fs::symlink_metadata).map(|it| it.blocks() * 512).sum()
            };
            let events = bytes_in(&data.join("events"));
            assert!(events <= EVENT_LOG_LIMIT + MIB, "{service}'s event log has {events} bytes");
            for process in footprint.processes.iter().filter(|it| !it.is_hypervisor()) {
                let pid = process.pid;
                let command =
                    fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
                let (name, disk) = match command.split('\0').nth(1) {
                    _ if pid == daemon.pid() => (service.to_string(), bytes_in(&data) - events),
                    Some(part @ ("keeper" | "disk-server")) => (format!("{service} {part}"), 0),
                    _ => continue,
                };
                let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64;
                processes
                    .insert(name, Usage { memory: process.anonymous_bytes(), descriptors, disk });
            }
        }
        let records = cluster.records::<SandboxRecord>("sandboxes/").len() as u64;
        Self { records, vms, processes }
    }
}

/// Whatever is beyond its allowance in all `late` samples, over the most in any `early` one.
pub fn growth(early: &[Sample], late: &[Sample]) -> Vec<String> {
    let more = |count: fn(&Sample) -> u64| {
        let most = |samples: &[Sample]| samples.iter().map(count).max().unwrap_or(0);
        most(late).saturating_sub(most(early))
    };
    let (records, vms) = (more(|it| it.records), more(|it| it.vms));
    assert!(vms <= 32, "the nodes have {vms} more VMs");
    let mut found = Vec::new();
    for name in early[0].processes.keys() {
        let mut check = |what, figure: fn(&Usage) -> u64, slack: u64| {
            let of = |sample: &Sample| figure(&sample.processes[name]);
            let before = early.iter().map(of).max().unwrap_or(0);
            let after = late.iter().map(of).min().unwrap_or(0);
            if after > before + before / 10 + slack {
                found.push(format!("{name}: {what} grew from {before} to {after}"));
            }
        };
        check("memory", |it| it.memory, 2 * MIB + records * BYTES_PER_RECORD);
        check("descriptors", |it| it.descriptors, 16 + vms * DESCRIPTORS_PER_VM);
        check("disk", |it| it.disk, 4 * MIB);
    }
    found
}

impl fmt::Display for Sample {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "with {} records and {} idle VMs:", self.records, self.vms)?;
        for (name, Usage { memory, descriptors, disk }) in &self.processes {
            let (memory, disk) = (memory >> 10, disk >> 10);
            writeln!(
                formatter,
                "  {name:<19} {memory:>7} KiB of memory {descriptors:>4} descriptors {disk:>7} KiB on disk"
            )?;
        }
        Ok(())
    }
}
