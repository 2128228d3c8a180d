use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use coppice_proto::guest::TAP_NAME;
use nix::net::if_::if_nametoindex;

use super::route;
use crate::{Error, Result};

nix::ioctl_write_ptr_bad!(attach, libc::TUNSETIFF, libc::ifreq);
nix::ioctl_write_int_bad!(set_owner, libc::TUNSETOWNER);
nix::ioctl_write_int_bad!(set_persistent, libc::TUNSETPERSIST);
nix::ioctl_readwrite_bad!(get_flags, libc::SIOCGIFFLAGS, libc::ifreq);

/// The guest's link. It has a carrier while a hypervisor holds it open.
#[derive(Clone, Copy)]
pub struct Tap {
    index: u32,
}

impl Tap {
    /// Makes and configures the tap in the thread's namespace.
    pub(super) fn create(owner: u32) -> Result<Self> {
        let device = File::options().read(true).write(true).open("/dev/net/tun");
        let device = device.map_err(Error::TunDevice)?;
        let (fd, request) = (device.as_raw_fd(), request(libc::IFF_TAP | libc::IFF_NO_PI));
        // SAFETY: `fd` is an open tun device. Of these calls, the first reads a whole `ifreq` and
        // the others take plain integers.
        let made = unsafe {
            attach(fd, &request)
                .and_then(|_| set_owner(fd, owner.cast_signed()))
                .and_then(|_| set_persistent(fd, 1))
        };
        let index = made.and_then(|_| if_nametoindex(TAP_NAME)).map_err(io::Error::from);
        let index = index.map_err(Error::trying("make a tap device"))?;
        // While `device` gives it a carrier. The kernel hurries when a link that has worked comes
        // back, but may leave one that never did for a second.
        route::configure(index).map_err(Error::trying("configure a sandbox's network"))?;
        Ok(Self { index })
    }

    /// The tap of the thread's namespace.
    pub(super) fn find() -> io::Result<Self> {
        Ok(Self { index: if_nametoindex(TAP_NAME)? })
    }

    /// Whether the tap in `socket`'s namespace passes packets.
    pub fn is_running(socket: BorrowedFd) -> io::Result<bool> {
        let mut request = request(0);
        // SAFETY: the call writes within the `ifreq`, and leaves the union holding flags.
        let flags = unsafe {
            get_flags(socket.as_raw_fd(), &mut request)?;
            request.ifr_ifru.ifru_flags
        };
        Ok(i32::from(flags) & libc::IFF_RUNNING != 0)
    }

    /// The kernel acts on a change of carrier in the background and drops packets until then, so
    /// an early SYN costs a second. Asking about the link makes Linux 6.8 and later catch up,
    /// and queues behind that work on older ones. Blocks.
    pub fn settle(self) -> io::Result<()> {
        route::query_link(self.index)
    }
}

fn request(flags: i32) -> libc::ifreq {
    // SAFETY: `ifreq` is plain data, for which zeroes are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(TAP_NAME.bytes()) {
        *slot = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = flags as libc::c_short;
    request
}
