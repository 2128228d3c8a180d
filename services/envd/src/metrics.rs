//! Samples of CPU, memory and disk use. Nothing here wakes by itself.

use std::{
    collections::VecDeque,
    fs, io,
    time::{Duration, Instant},
};

use coppice_proto::{time, v1::Metric};
use nix::sys::statvfs::statvfs;
use parking_lot::Mutex;

/// How often samples are kept.
pub const INTERVAL: Duration = Duration::from_secs(5);
const MAX_SAMPLES: usize = 720;

#[derive(Default)]
pub struct Metrics(Mutex<History>);

#[derive(Default)]
struct History {
    samples: VecDeque<Metric>,
    kept_at: Option<Instant>,
    /// As of the last kept sample.
    ticks: Ticks,
}

#[derive(Clone, Copy, Default)]
struct Ticks {
    busy: u64,
    total: u64,
}

impl Metrics {
    /// The kept samples, then one taken now.
    pub fn recent(&self) -> io::Result<Vec<Metric>> {
        let mut history = self.0.lock();
        let mut samples: Vec<_> = history.samples.iter().copied().collect();
        samples.push(history.sample()?);
        Ok(samples)
    }

    pub fn sample_if_due(&self) {
        let mut history = self.0.lock();
        if history.is_due() {
            // The next caller of `recent` hears of a lasting failure.
            let _ = history.sample();
        }
    }

    pub fn clear(&self) {
        let mut history = self.0.lock();
        history.samples.clear();
        history.kept_at = None;
    }
}

impl History {
    fn is_due(&self) -> bool {
        self.kept_at.is_none_or(|kept_at| kept_at.elapsed() >= INTERVAL)
    }

    fn sample(&mut self) -> io::Result<Metric> {
        let stat = fs::read_to_string("/proc/stat")?;
        let memory = fs::read_to_string("/proc/meminfo")?;
        let disk = statvfs("/")?;
        let ticks = ticks(&stat);
        let busy = ticks.busy.saturating_sub(self.ticks.busy);
        let elapsed = ticks.total.saturating_sub(self.ticks.total).max(busy).max(1);
        let total = bytes(&memory, "MemTotal:");
        let sample = Metric {
            time: Some(time::now()),
            cpus: stat.lines().skip(1).take_while(|line| line.starts_with("cpu")).count() as u32,
            cpu_used_percent: 100.0 * busy as f32 / elapsed as f32,
            memory_total_bytes: total,
            memory_used_bytes: total.saturating_sub(bytes(&memory, "MemAvailable:")),
            memory_cache_bytes: bytes(&memory, "Cached:"),
            disk_total_bytes: disk.blocks() * disk.fragment_size(),
            disk_used_bytes: (disk.blocks() - disk.blocks_free()) * disk.fragment_size(),
        };
        if self.is_due() {
            if self.samples.len() == MAX_SAMPLES {
                self.samples.pop_front();
            }
            self.samples.push_back(sample);
            (self.kept_at, self.ticks) = (Some(Instant::now()), ticks);
        }
        Ok(sample)
    }
}

pub fn total_memory() -> io::Result<u64> {
    Ok(bytes(&fs::read_to_string("/proc/meminfo")?, "MemTotal:"))
}

/// The columns are user, nice, system, idle, iowait, irq, softirq and steal.
fn ticks(stat: &str) -> Ticks {
    let columns = || stat.split_whitespace().skip(1).take(8).filter_map(|n| n.parse::<u64>().ok());
    let total = columns().sum();
    Ticks { busy: total - columns().skip(3).take(2).sum::<u64>(), total }
}

fn bytes(meminfo: &str, label: &str) -> u64 {
    field(meminfo, label).unwrap_or(0) << 10
}

/// The number after `label` in one of the kernel's files of labelled lines.
pub fn field(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}
