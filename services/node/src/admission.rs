//! Whether one more sandbox fits. Guests share pages and touch few of their own, so what counts is
//! the memory that the host has left, not the sum of their sizes.

use std::{fs, sync::Arc, thread};

use coppice_proto::{OrInternal, Reason, v1::Resources};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Result;

/// Left to the host, and to the growth of running guests.
const RESERVE_SHARE: u32 = 16;
/// What a new sandbox is expected to touch soon.
const EXPECTED_MIB: u32 = 32;
/// Firecracker's limit.
const MAX_CPUS: usize = 32;
const MAX_DISK_MIB: u32 = 1 << 20;

pub struct Admission {
    pub largest: Resources,
    seats: Arc<Semaphore>,
    seat_count: u32,
    reserve_mib: u32,
}

/// Held for as long as a sandbox runs.
pub type Seat = OwnedSemaphorePermit;

impl Admission {
    pub fn new(seat_count: u32) -> Result<Self> {
        let total_mib = meminfo_mib("MemTotal:")?;
        let reserve_mib = total_mib / RESERVE_SHARE;
        let cpus =
            thread::available_parallelism().or_internal("counting CPUs")?.get().min(MAX_CPUS);
        let largest = Resources {
            cpus: cpus as u32,
            memory_mib: total_mib - reserve_mib,
            disk_mib: MAX_DISK_MIB,
        };
        let seats = Arc::new(Semaphore::new(seat_count as usize));
        Ok(Self { largest, seats, seat_count, reserve_mib })
    }

    pub fn admit(&self) -> Result<Seat> {
        if self.memory_room()? == 0 {
            return Err(Reason::NoCapacity.error("the node is out of memory"));
        }
        self.seats.clone().try_acquire_owned().map_err(|_| {
            Reason::NoCapacity.error(format!("the node already runs {} sandboxes", self.seat_count))
        })
    }

    pub fn running(&self) -> u32 {
        self.seat_count - self.seats.available_permits() as u32
    }

    pub fn room(&self) -> Result<u32> {
        Ok(self.memory_room()?.min(self.seat_count - self.running()))
    }

    fn memory_room(&self) -> Result<u32> {
        Ok(meminfo_mib("MemAvailable:")?.saturating_sub(self.reserve_mib) / EXPECTED_MIB)
    }
}

fn meminfo_mib(field: &str) -> Result<u32> {
    const READING: &str = "reading /proc/meminfo";
    let text = fs::read_to_string("/proc/meminfo").or_internal(READING)?;
    let mut words = text.split_whitespace().skip_while(|word| *word != field);
    let kib: u64 = words.nth(1).unwrap_or_default().parse().or_internal(READING)?;
    u32::try_from(kib >> 10).or_internal(READING)
}
