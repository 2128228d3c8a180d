//! Answers a device's requests, one at a time on the queue's thread.

use std::{io, sync::Arc};

use libublk::{
    BufDesc, BufDescList, UblkError, UblkIORes,
    io::{UblkDev, UblkQueue},
    sys,
};
use parking_lot::RwLock;

use crate::{patience::outlast_outage, throttle::Drive};

const SECTOR_BYTES: u64 = 512;

#[derive(Clone)]
pub enum Backing {
    Blank,
    Disk(Arc<Drive>),
    Gone,
}

pub fn serve(id: u16, device: &UblkDev, backing: &RwLock<Backing>) {
    if let Err(error) = try_serve(id, device, backing) {
        tracing::error!(?error, "cannot serve a ublk queue");
        // Or the device's start would wait for this queue for ever.
        device.notify_buffer_registration_complete(true);
    }
}

fn try_serve(id: u16, device: &UblkDev, backing: &RwLock<Backing>) -> Result<(), UblkError> {
    let mut buffers = device.alloc_queue_io_bufs();
    let queue = UblkQueue::new(id, device)?;
    let queue = queue.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers)))?;
    queue.wait_and_handle_io(|queue, tag, _| {
        let buffer = buffers[usize::from(tag)].as_mut_slice();
        let serving = backing.read().clone();
        await_turn(queue.get_iod(tag), serving);
        let attempt = || {
            // A copy, so that a detach need not wait for a fetch.
            let backing = backing.read().clone();
            handle(queue.get_iod(tag), buffer, &backing)
        };
        let result = match outlast_outage(attempt) {
            Ok(bytes) => bytes as i32,
            Err(error) => {
                crate::report_io_error(&error);
                -error.raw_os_error().unwrap_or(libc::EIO)
            }
        };
        let result = Ok(UblkIORes::Result(result));
        if let Err(error) = queue.complete_io_cmd_unified(tag, BufDesc::Slice(buffer), result) {
            tracing::error!(?error, "cannot complete a ublk request");
        }
    });
    Ok(())
}

/// The thread is this device's own, so nobody else waits with it.
fn await_turn(request: &sys::ublksrv_io_desc, backing: Backing) {
    let Backing::Disk(disk) = backing else { return };
    let has_data = matches!(request.op_flags & 0xff, sys::UBLK_IO_OP_READ | sys::UBLK_IO_OP_WRITE);
    let bytes = if has_data { u64::from(request.nr_sectors) * SECTOR_BYTES } else { 0 };
    if !disk.throttle.admit(bytes) {
        disk.throttle.wait();
    }
}

/// Returns how many bytes of `buffer` the request moved.
fn handle(request: &sys::ublksrv_io_desc, buffer: &mut [u8], backing: &Backing) -> io::Result<u64> {
    let offset = request.start_sector * SECTOR_BYTES;
    let length = u64::from(request.nr_sectors) * SECTOR_BYTES;
    let data = buffer.get_mut(..length as usize).ok_or(io::ErrorKind::InvalidInput);
    match (request.op_flags & 0xff, backing) {
        (sys::UBLK_IO_OP_READ, Backing::Blank) => data?.fill(0),
        (sys::UBLK_IO_OP_READ, Backing::Disk(disk)) => disk.read(offset, data?)?,
        (sys::UBLK_IO_OP_WRITE, Backing::Disk(disk)) => disk.write(offset, data?)?,
        (sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES, Backing::Disk(disk)) => {
            return disk.zero(offset, length).map(|()| 0);
        }
        // What a killed VM left dirty. Failing it would only fill the kernel's log.
        (sys::UBLK_IO_OP_WRITE, Backing::Gone) => {}
        (_, Backing::Disk(_)) => return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP)),
        _ => return Err(io::Error::other("the device has no volume")),
    }
    Ok(length)
}
