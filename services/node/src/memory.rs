//! How much memory guests may still take. They share pages and touch few of their own, so what
//! counts is real use, not the sum of their sizes.

use std::{
    fs,
    sync::atomic::{AtomicU32, Ordering},
};

use coppice_proto::OrInternal;
use tonic::Result;

/// Left to the host, and to the growth of running guests.
const RESERVE_SHARE: u32 = 8;

pub struct Budget {
    pub total_mib: u32,
    /// The budget is less than the host's memory, so the VMs have to be measured.
    pub is_partial: bool,
    used_mib: AtomicU32,
}

/// Each level includes the measures of those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Pressure {
    None,
    /// Only high priority is admitted, and the pools are given up.
    Tight,
    /// Sandboxes are put to sleep.
    High,
    /// All guests stand still until that has made room.
    Critical,
}

impl Budget {
    pub fn new(limit_mib: Option<u32>) -> Result<Self> {
        let host_mib = meminfo_mib("MemTotal:")?;
        let total_mib = limit_mib.map_or(host_mib, |limit| limit.min(host_mib));
        Ok(Self { total_mib, is_partial: total_mib < host_mib, used_mib: AtomicU32::new(0) })
    }

    pub fn reserve_mib(&self) -> u32 {
        self.total_mib / RESERVE_SHARE
    }

    pub fn free_mib(&self) -> Result<u32> {
        let unused = self.total_mib.saturating_sub(self.used_mib.load(Ordering::Relaxed));
        Ok(meminfo_mib("MemAvailable:")?.min(unused))
    }

    pub fn note_use(&self, mib: u32) {
        if self.is_partial {
            self.used_mib.store(mib, Ordering::Relaxed);
        }
    }

    pub fn pressure(&self, free_mib: u32) -> Pressure {
        match free_mib * 4 / self.reserve_mib().max(1) {
            0 => Pressure::Critical,
            1 => Pressure::High,
            2 | 3 => Pressure::Tight,
            _ => Pressure::None,
        }
    }

    pub fn is_at_ease(&self) -> bool {
        self.free_mib().is_ok_and(|free| self.pressure(free) == Pressure::None)
    }
}

fn meminfo_mib(field: &str) -> Result<u32> {
    const READING: &str = "reading /proc/meminfo";
    let text = fs::read_to_string("/proc/meminfo").or_internal(READING)?;
    let mut words = text.split_whitespace().skip_while(|word| *word != field);
    let kib: u64 = words.nth(1).unwrap_or_default().parse().or_internal(READING)?;
    u32::try_from(kib >> 10).or_internal(READING)
}
