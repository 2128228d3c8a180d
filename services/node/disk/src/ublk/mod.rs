//! Disks as block devices, made ahead of the requests that need them.
//!
//! A device serves one volume and is then removed, so no cached page, open descriptor or device
//! node of one VM can ever show another's data.

mod device;
mod queue;

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::device::{Device, probe};
use crate::throttle::Drive;

/// A device's size is fixed when it starts, so there are spares for the sizes last asked for.
const SIZES: usize = 2;
const SPARES_PER_SIZE: usize = 16;
/// Making a device takes CPU from a burst of starts, so that waits until the burst is over or few
/// spares are left.
const BURST_ENDS_AFTER: Duration = Duration::from_secs(1);
const FEW_SPARES: usize = 2;
/// The kernel removes a device only once nobody has it open.
const REMOVAL_DEADLINE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Pool {
    /// Most recent size first.
    spares: Mutex<VecDeque<(u64, Vec<Device>)>>,
    taken: Notify,
    closing: CancellationToken,
    /// The refilling, and each device until it is removed.
    alive: TaskTracker,
}

impl Pool {
    pub fn new() -> io::Result<Arc<Self>> {
        probe()?;
        device::remove_orphans();
        let pool = Arc::new(Self::default());
        let refilling = pool.closing.clone().run_until_cancelled_owned(pool.clone().refill());
        pool.alive.spawn(refilling);
        Ok(pool)
    }

    pub async fn serve(&self, disk: Arc<Drive>) -> io::Result<Device> {
        let device = match self.take(disk.size()) {
            Some(device) => device,
            None => Device::start(disk.size(), self.alive.token()).await?,
        };
        self.taken.notify_one();
        crate::blocking(move || device.bind(disk).map(|()| device)).await
    }

    /// Removes the spares, and waits until every device is gone.
    pub async fn close(&self) {
        self.closing.cancel();
        self.spares.lock().clear();
        self.alive.close();
        if timeout(REMOVAL_DEADLINE, self.alive.wait()).await.is_err() {
            tracing::warn!(devices = self.alive.len(), "some ublk devices are still open");
        }
    }

    fn take(&self, size: u64) -> Option<Device> {
        let mut spares = self.spares.lock();
        let position = spares.iter().position(|(other, _)| *other == size);
        let (_, mut devices) = position.and_then(|at| spares.remove(at)).unwrap_or_default();
        let device = devices.pop();
        spares.push_front((size, devices));
        spares.truncate(SIZES);
        device
    }

    async fn refill(self: Arc<Self>) {
        loop {
            self.taken.notified().await;
            while self.size_with_fewer_than(FEW_SPARES).is_none()
                && timeout(BURST_ENDS_AFTER, self.taken.notified()).await.is_ok()
            {}
            while let Some(size) = self.size_with_fewer_than(SPARES_PER_SIZE) {
                let device = match Device::start(size, self.alive.token()).await {
                    Ok(device) => device,
                    Err(error) => {
                        tracing::debug!(%error, "cannot make a spare ublk device");
                        break;
                    }
                };
                let mut spares = self.spares.lock();
                if let Some((_, devices)) = spares.iter_mut().find(|(other, _)| *other == size) {
                    devices.push(device);
                }
            }
        }
    }

    fn size_with_fewer_than(&self, count: usize) -> Option<u64> {
        let spares = self.spares.lock();
        spares.iter().find(|(_, devices)| devices.len() < count).map(|(size, _)| *size)
    }
}
