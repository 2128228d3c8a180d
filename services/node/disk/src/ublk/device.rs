//! One block device's life. It has a thread of its own, since libublk's handles stay on one thread.

use std::{
    fs::{self, File, OpenOptions},
    io,
    os::fd::AsRawFd,
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use coppice_layers::BLOCK_BYTES;
use libublk::{
    UblkError, UblkFlags,
    ctrl::{UblkCtrl, UblkCtrlBuilder},
    io::UblkDev,
    sys,
};
use parking_lot::RwLock;
use tokio::sync::oneshot;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::queue::{self, Backing};
use crate::throttle::Drive;

const CONTROL: &str = "/dev/ublk-control";
/// The upper half of a device's label, which tells it from other programs'. The lower half is the
/// server's process id: the kernel's own record of that is cleared when a device stops.
const MARK: u64 = u32::from_be_bytes(*b"cop1") as u64;
/// How long the kernel may take to stop the devices of a server that was just killed.
const STOPPING: Duration = Duration::from_secs(5);
/// Requests are served one at a time, and each place has a buffer that stays in memory once used.
const QUEUE_DEPTH: u16 = 4;
const MAX_REQUEST_BYTES: u32 = 256 << 10;
/// Hypervisors write through the page cache, and a capture has to wait for what is dirty there.
const MAX_DIRTY_BYTES: u64 = 32 << 20;

nix::ioctl_none!(drop_cached_pages, 0x12, 97);

/// Dropping it cuts the device off at once, and has it removed in the background.
pub struct Device {
    path: String,
    /// Locked, which tells udev not to look at what the guest writes.
    file: File,
    backing: Arc<RwLock<Backing>>,
    _stop: oneshot::Sender<()>,
}

impl Device {
    /// The device starts blank, so the kernel's scan for partitions sees nothing of a guest's.
    pub async fn start(size: u64, alive: TaskTrackerToken) -> io::Result<Self> {
        let (started, outcome) = oneshot::channel();
        let thread = thread::Builder::new().name("ublk".into()).spawn(move || {
            let _alive = alive;
            run(size, started)
        })?;
        match outcome.await {
            Ok(device) => device,
            Err(_) => Err(match crate::blocking(|| thread.join()).await {
                Ok(Err(error)) => io::Error::other(format!("{error:?}")),
                _ => io::Error::other("the device's thread ended"),
            }),
        }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn bind(&self, disk: Arc<Drive>) -> io::Result<()> {
        *self.backing.write() = Backing::Disk(disk);
        // SAFETY: BLKFLSBUF takes no argument, and the descriptor is open.
        unsafe { drop_cached_pages(self.file.as_raw_fd()) }?;
        Ok(())
    }

    fn open(
        path: String,
        backing: Arc<RwLock<Backing>>,
        stop: oneshot::Sender<()>,
    ) -> io::Result<Self> {
        let file = File::open(&path)?;
        file.lock()?;
        let limits = Path::new("/sys/block").join(path.trim_start_matches("/dev/")).join("bdi");
        // Before Linux 6.2 there is only the ratio.
        fs::write(limits.join("max_bytes"), MAX_DIRTY_BYTES.to_string())
            .and_then(|()| fs::write(limits.join("strict_limit"), "1"))
            .or_else(|_| fs::write(limits.join("max_ratio"), "1"))?;
        Ok(Self { path, file, backing, _stop: stop })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        *self.backing.write() = Backing::Gone;
    }
}

fn run(size: u64, started: oneshot::Sender<io::Result<Device>>) -> Result<(), UblkError> {
    let control = UblkCtrlBuilder::default()
        .name("coppice")
        .depth(QUEUE_DEPTH)
        .io_buf_bytes(MAX_REQUEST_BYTES)
        .ctrl_target_flags(MARK << 32 | u64::from(std::process::id()))
        .dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV)
        .build()?;
    let backing = Arc::new(RwLock::new(Backing::Blank));
    let served = backing.clone();
    control.run_target(
        |device| {
            describe(device, size);
            Ok(())
        },
        move |queue, device| queue::serve(queue, device, &served),
        move |control| {
            let (stop, stopped) = oneshot::channel();
            drop(started.send(Device::open(control.get_bdev_path(), backing, stop)));
            let _ = stopped.blocking_recv();
            if let Err(error) = control.kill_dev() {
                tracing::warn!(?error, "cannot stop a ublk device");
            }
        },
    )?;
    Ok(())
}

fn describe(device: &mut UblkDev, size: u64) {
    const MAX_DISCARD_SECTORS: u32 = 1 << 22;
    device.set_default_params(size);
    let parameters = &mut device.tgt.params;
    // No write cache, so the kernel sends no flushes.
    parameters.basic.attrs = 0;
    parameters.types |= sys::UBLK_PARAM_TYPE_DISCARD;
    parameters.discard = sys::ublk_param_discard {
        discard_granularity: BLOCK_BYTES as u32,
        max_discard_sectors: MAX_DISCARD_SECTORS,
        max_write_zeroes_sectors: MAX_DISCARD_SECTORS,
        max_discard_segments: 1,
        ..Default::default()
    };
}

/// Checks that this kernel has ublk, and that it answers this process.
pub fn probe() -> io::Result<()> {
    let control = OpenOptions::new().read(true).write(true).open(CONTROL);
    control.map_err(|error| io::Error::new(error.kind(), format!("{CONTROL}: {error}")))?;
    // On a thread of its own, since libublk leaves a ring on the thread that calls it.
    let features = thread::spawn(UblkCtrl::get_features).join().ok().flatten();
    features.map(drop).ok_or_else(|| io::Error::other("the driver does not list its features"))
}

/// Removes the devices of a disk server that was killed.
pub fn remove_orphans() {
    let deadline = Instant::now() + STOPPING;
    let remove = move |id: u32| {
        let Ok(control) = UblkCtrl::new_simple(id as i32) else { return };
        let flags = control.dev_info().ublksrv_flags;
        if flags >> 32 != MARK || Path::new("/proc").join((flags as u32).to_string()).exists() {
            return;
        }
        // One that stays live belongs to a server in another pid namespace.
        while control.dev_info().state != sys::UBLK_S_DEV_DEAD as u16 {
            thread::sleep(Duration::from_millis(20));
            if Instant::now() > deadline || control.read_dev_info().is_err() {
                return;
            }
        }
        if let Err(error) = control.del_dev_async() {
            tracing::warn!(id, ?error, "cannot remove an orphaned ublk device");
        }
    };
    let _ = thread::spawn(move || UblkCtrl::for_each_dev_id(remove)).join();
}
