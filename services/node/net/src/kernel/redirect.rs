//! The nftables rules that hand a guest's packets to the relay. `nft list ruleset` shows them as:
//!
//! ```text
//! ip saddr != GUEST drop
//! ip protocol != icmp ip protocol != tcp ip protocol != udp drop
//! ip protocol icmp ip daddr != HOST drop
//! ip daddr FIRST-LAST [th dport PORT] [tproxy to :53] accept     # one for each span
//! ```
//!
//! Every address is local, so the kernel refuses a packet that is accepted without `tproxy`.
//! Attribute numbers are those of `linux/netfilter/nf_tables.h`.

use std::io::ErrorKind;

use coppice_proto::guest::{GUEST_ADDRESS, HOST_ADDRESS};
use ipnet::Ipv4Net;
use libc::{NF_ACCEPT, NF_DROP, NFT_CMP_EQ, NFT_CMP_GTE, NFT_CMP_LTE, NFT_CMP_NEQ};

use super::netlink::{CREATE, attribute, exchange, message, nested};
use crate::{Error, Result, dns};

const NAME: &str = "coppice";

/// A header, and an offset in it.
type Field = (i32, i32);
const PROTOCOL: Field = (libc::NFT_PAYLOAD_NETWORK_HEADER, 9);
const SOURCE: Field = (libc::NFT_PAYLOAD_NETWORK_HEADER, 12);
const DESTINATION: Field = (libc::NFT_PAYLOAD_NETWORK_HEADER, 16);
const PORT: Field = (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2);

/// Destinations that share a fate. The first span that matches decides.
pub struct Span {
    pub block: Ipv4Net,
    pub port: Option<u16>,
    pub fate: Fate,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Relayed,
    Refused,
}

/// The rules as one netlink batch, the same for every namespace.
pub struct Redirect(Vec<u8>);

impl Redirect {
    pub fn new(spans: &[Span]) -> Self {
        let [icmp, tcp, udp] = [libc::IPPROTO_ICMP, libc::IPPROTO_TCP, libc::IPPROTO_UDP]
            .map(|protocol| [protocol as u8]);
        let differs = |field, value: &[u8]| compare(field, NFT_CMP_NEQ, value);
        let hook = [number(1, libc::NF_INET_PRE_ROUTING), number(2, libc::NF_IP_PRI_MANGLE)];
        let chain = [text(1, NAME), text(3, NAME), nested(4, &hook), text(7, "filter")];
        let mut batch = vec![
            bracket(libc::NFNL_MSG_BATCH_BEGIN),
            request(libc::NFT_MSG_NEWTABLE, &[text(1, NAME)]),
            request(libc::NFT_MSG_NEWCHAIN, &chain),
            rule(&[differs(SOURCE, &GUEST_ADDRESS.octets()), verdict(NF_DROP)]),
            rule(&[
                [icmp, tcp, udp].map(|protocol| differs(PROTOCOL, &protocol)).concat(),
                verdict(NF_DROP),
            ]),
            rule(&[
                compare(PROTOCOL, NFT_CMP_EQ, &icmp),
                differs(DESTINATION, &HOST_ADDRESS.octets()),
                verdict(NF_DROP),
            ]),
        ];
        batch.extend(spans.iter().map(span_rule));
        batch.push(bracket(libc::NFNL_MSG_BATCH_END));
        Self(batch.concat())
    }

    /// Installs the rules in the thread's namespace.
    pub(super) fn install(&self) -> Result<()> {
        exchange(libc::NETLINK_NETFILTER, &self.0).map(drop).map_err(|error| {
            let unsupported = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unsupported);
            if unsupported || error.raw_os_error() == Some(libc::EPROTONOSUPPORT) {
                return Error::Tproxy(error);
            }
            Error::trying("install a sandbox's redirect rules")(error)
        })
    }
}

fn span_rule(span: &Span) -> Vec<u8> {
    let mut steps = vec![
        compare(DESTINATION, NFT_CMP_GTE, &span.block.network().octets()),
        compare(DESTINATION, NFT_CMP_LTE, &span.block.broadcast().octets()),
    ];
    steps.extend(span.port.map(|port| compare(PORT, NFT_CMP_EQ, &port.to_be_bytes())));
    if span.fate == Fate::Relayed {
        // With no address, tproxy takes the tap's. The name server's sockets serve every flow.
        let port = value(2, &dns::PORT.to_be_bytes());
        steps.push(expression("immediate", &[number(1, libc::NFT_REG_1), port]));
        let family = number(1, libc::NFPROTO_IPV4);
        steps.push(expression("tproxy", &[family, number(3, libc::NFT_REG_1)]));
    }
    steps.push(verdict(NF_ACCEPT));
    rule(&steps)
}

fn bracket(kind: i32) -> Vec<u8> {
    message(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8], &[])
}

fn request(kind: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    message(kind, CREATE, &[libc::NFPROTO_IPV4 as u8, 0, 0, 0], attributes)
}

fn rule(steps: &[Vec<u8>]) -> Vec<u8> {
    request(libc::NFT_MSG_NEWRULE, &[text(1, NAME), text(2, NAME), nested(4, steps)])
}

fn compare((header, offset): Field, operator: i32, operand: &[u8]) -> Vec<u8> {
    let register = || number(1, libc::NFT_REG_1);
    let load = [register(), number(2, header), number(3, offset), number(4, operand.len() as i32)];
    let test = [register(), number(2, operator), value(3, operand)];
    [expression("payload", &load), expression("cmp", &test)].concat()
}

fn verdict(code: i32) -> Vec<u8> {
    let data = nested(2, &[nested(2, &[number(1, code)])]);
    expression("immediate", &[number(1, libc::NFT_REG_VERDICT), data])
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, attributes)])
}

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, bytes)])
}

fn number(kind: u16, number: i32) -> Vec<u8> {
    attribute(kind, &number.to_be_bytes())
}

fn text(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}
