//! Holds each disk to a rate, so that one guest cannot take all of the node's storage.

use std::{
    num::{NonZeroU32, NonZeroU64},
    ops::Deref,
    time::{Duration, Instant},
};

use coppice_layers::Disk;
use parking_lot::{Condvar, Mutex};

/// How much unused time a disk can save up.
const BURST: Duration = Duration::from_secs(1);
/// A wait lasts this much longer than it must, which spares the next requests theirs.
const HEAD_START: Duration = Duration::from_millis(10);

/// What one disk may do in a second. A request counts against the one that it takes more of.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub bytes: NonZeroU64,
    pub operations: NonZeroU32,
}

/// A disk as its guest gets it, through either front end.
pub struct Drive {
    disk: Disk,
    pub throttle: Throttle,
}

impl Drive {
    pub fn new(disk: Disk, rate: Rate) -> Self {
        Self { disk, throttle: Throttle::new(rate) }
    }
}

impl Deref for Drive {
    type Target = Disk;

    fn deref(&self) -> &Disk {
        &self.disk
    }
}

pub struct Throttle {
    rate: Rate,
    /// When the requests so far are paid for. `None` while the limit is lifted.
    paid_at: Mutex<Option<Instant>>,
    lifted: Condvar,
}

impl Throttle {
    fn new(rate: Rate) -> Self {
        Self { rate, paid_at: Mutex::new(Some(full_credit())), lifted: Condvar::new() }
    }

    /// Counts a request, and says whether it may go on without a `wait`.
    pub fn admit(&self, bytes: u64) -> bool {
        let by_size = Duration::from_secs_f64(bytes as f64 / self.rate.bytes.get() as f64);
        let cost = by_size.max(Duration::from_secs(1) / self.rate.operations.get());
        self.paid_at.lock().as_mut().is_none_or(|paid_at| {
            *paid_at = full_credit().max(*paid_at) + cost;
            *paid_at <= Instant::now()
        })
    }

    /// Blocks until what has been counted is paid for. Not for a thread that other disks need.
    pub fn wait(&self) {
        let mut paid_at = self.paid_at.lock();
        if let Some(until) = paid_at.filter(|&at| at > Instant::now()) {
            self.lifted.wait_until(&mut paid_at, until + HEAD_START);
        }
    }

    /// Lifting it ends the waits. It comes back with neither debt nor credit.
    pub fn set_lifted(&self, lifted: bool) {
        let mut paid_at = self.paid_at.lock();
        *paid_at = (!lifted).then(|| paid_at.unwrap_or_else(Instant::now));
        if lifted {
            self.lifted.notify_all();
        }
    }
}

fn full_credit() -> Instant {
    let now = Instant::now();
    now.checked_sub(BURST).unwrap_or(now)
}
