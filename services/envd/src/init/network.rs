//! The same addresses in every guest, so a restored one needs no new configuration.

use std::{
    fs, io, mem,
    net::{Ipv4Addr, UdpSocket},
    os::fd::AsRawFd,
};

use coppice_proto::guest::{GUEST_ADDRESS, HOST_ADDRESS, HOST_MAC, NETMASK};
use libc::{c_char, ifreq, sockaddr};
use nix::errno::Errno;

use crate::errors::Explain;

const NIC: &str = "eth0";

pub fn configure() -> io::Result<()> {
    // Router solicitations would wake an idle guest. A kernel without IPv6 has no such file.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{NIC}/disable_ipv6"), "1");
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    bring_up(&socket, "lo")?;
    for (request, address) in [(libc::SIOCSIFADDR, GUEST_ADDRESS), (libc::SIOCSIFNETMASK, NETMASK)]
    {
        let mut interface = interface(NIC);
        interface.ifr_ifru.ifru_addr = socket_address(address);
        // SAFETY: both requests take an `ifreq` that holds an address.
        unsafe { control(&socket, request, &interface) }.doing("giving eth0 its address")?;
    }
    bring_up(&socket, NIC)?;
    add_default_route(&socket)?;
    pin_host_neighbour(&socket)
}

fn bring_up(socket: &UdpSocket, name: &str) -> io::Result<()> {
    let mut interface = interface(name);
    interface.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_MULTICAST) as i16;
    // SAFETY: the request takes an `ifreq` that holds flags.
    unsafe { control(socket, libc::SIOCSIFFLAGS, &interface) }
        .doing(format_args!("starting {name}"))
}

fn add_default_route(socket: &UdpSocket) -> io::Result<()> {
    // SAFETY: all zeroes are a valid `rtentry`.
    let mut route: libc::rtentry = unsafe { mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = socket_address(HOST_ADDRESS);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: the request takes an `rtentry`, whose one pointer is null.
    unsafe { control(socket, libc::SIOCADDRT, &route) }.doing("adding the default route")
}

/// Spares a restored guest's first reply a round of ARP.
fn pin_host_neighbour(socket: &UdpSocket) -> io::Result<()> {
    let entry = libc::arpreq {
        arp_pa: socket_address(HOST_ADDRESS),
        arp_ha: sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: padded(&HOST_MAC) },
        arp_flags: libc::ATF_PERM | libc::ATF_COM,
        arp_netmask: socket_address(Ipv4Addr::UNSPECIFIED),
        arp_dev: padded(NIC.as_bytes()),
    };
    // SAFETY: the request takes an `arpreq`.
    unsafe { control(socket, libc::SIOCSARP, &entry) }.doing("pinning the host's MAC address")
}

/// # Safety
///
/// `T` must be what `request` reads, and the request must write nothing.
unsafe fn control<T>(socket: &UdpSocket, request: libc::Ioctl, argument: &T) -> nix::Result<()> {
    // SAFETY: by this function's contract.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request, argument) }).map(drop)
}

fn interface(name: &str) -> ifreq {
    // SAFETY: all zeroes are a valid `ifreq`.
    ifreq { ifr_name: padded(name.as_bytes()), ..unsafe { mem::zeroed() } }
}

fn socket_address(address: Ipv4Addr) -> sockaddr {
    let [a, b, c, d] = address.octets();
    sockaddr { sa_family: libc::AF_INET as u16, sa_data: padded(&[0, 0, a, b, c, d]) }
}

fn padded<const N: usize>(bytes: &[u8]) -> [c_char; N] {
    std::array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as c_char))
}
