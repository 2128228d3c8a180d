//! Links, addresses and routes, by rtnetlink.

use std::io;
use std::net::Ipv4Addr;

use coppice_proto::guest::{GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, HOST_MAC, NETMASK};

use super::netlink::{CREATE, attribute, exchange, message};

const LOOPBACK_INDEX: u32 = 1;
const INET: u8 = libc::AF_INET as u8;
/// Where `struct rtmsg` has the route's type.
const ROUTE_TYPE_OFFSET: usize = 7;

/// Makes every address but the guest's local to the thread's namespace.
pub fn configure(tap: u32) -> io::Result<()> {
    let up = libc::IFF_UP as u32;
    let prefix = NETMASK.to_bits().count_ones() as u8;
    let ifaddrmsg = [[INET, prefix, 0, libc::RT_SCOPE_UNIVERSE], tap.to_ne_bytes()].concat();
    let permanent = libc::NUD_PERMANENT.to_ne_bytes();
    let ndmsg = [&[INET, 0, 0, 0][..], &tap.to_ne_bytes(), &permanent, &[0, 0]].concat();
    let (table, origin, scope) = (libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_HOST);
    let rtmsg = [INET, 0, 0, 0, table, origin, scope, libc::RTN_LOCAL, 0, 0, 0, 0];

    let mac = [attribute(libc::IFLA_ADDRESS, &HOST_MAC)];
    let address = [attribute(libc::IFA_LOCAL, &HOST_ADDRESS.octets())];
    let guest = [
        attribute(libc::NDA_DST, &GUEST_ADDRESS.octets()),
        attribute(libc::NDA_LLADDR, &GUEST_MAC),
    ];
    let by_loopback = [attribute(libc::RTA_OIF, &LOOPBACK_INDEX.to_ne_bytes())];
    let requests = [
        message(libc::RTM_SETLINK, 0, &ifinfomsg(LOOPBACK_INDEX, up), &[]),
        message(libc::RTM_SETLINK, 0, &ifinfomsg(tap, up), &mac),
        message(libc::RTM_NEWADDR, CREATE, &ifaddrmsg, &address),
        message(libc::RTM_NEWNEIGH, CREATE, &ndmsg, &guest),
        message(libc::RTM_NEWROUTE, CREATE, &rtmsg, &by_loopback),
    ];
    exchange(libc::NETLINK_ROUTE, &requests.concat()).map(drop)
}

pub fn query_link(index: u32) -> io::Result<()> {
    exchange(libc::NETLINK_ROUTE, &message(libc::RTM_GETLINK, 0, &ifinfomsg(index, 0), &[]))
        .map(drop)
}

/// Whether the kernel would send packets for `address` to one other machine. Asking each time
/// covers addresses that the host gains later, and whole blocks that are routed as local.
pub fn leaves_host(address: Ipv4Addr) -> bool {
    let rtmsg = [INET, 32, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let destination = [attribute(libc::RTA_DST, &address.octets())];
    exchange(libc::NETLINK_ROUTE, &message(libc::RTM_GETROUTE, 0, &rtmsg, &destination))
        .is_ok_and(|route| route.get(ROUTE_TYPE_OFFSET) == Some(&libc::RTN_UNICAST))
}

fn ifinfomsg(index: u32, set_flags: u32) -> Vec<u8> {
    [0, index, set_flags, set_flags].map(u32::to_ne_bytes).concat()
}
