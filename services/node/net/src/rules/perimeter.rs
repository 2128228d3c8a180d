use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU16;
use std::str::FromStr;

use coppice_proto::guest::HOST_ADDRESS;
use ipnet::{IpNet, Ipv4Net};

use super::{Domain, RuleError, parse_block};
use crate::kernel::{Fate, Span};

/// IANA's special-purpose blocks, multicast, and one public address that is a host's own service.
const CLOSED: [Ipv4Net; 15] = [
    block([0, 0, 0, 0], 8),
    block([10, 0, 0, 0], 8),
    block([100, 64, 0, 0], 10),
    block([127, 0, 0, 0], 8),
    block([168, 63, 129, 16], 32), // Azure's platform services
    block([169, 254, 0, 0], 16),
    block([172, 16, 0, 0], 12),
    block([192, 0, 0, 0], 24),
    block([192, 0, 2, 0], 24),
    block([192, 88, 99, 0], 24),
    block([192, 168, 0, 0], 16),
    block([198, 18, 0, 0], 15),
    block([198, 51, 100, 0], 24),
    block([203, 0, 113, 0], 24),
    block([224, 0, 0, 0], 3),
];

const fn block([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

/// A private endpoint that the operator lets sandboxes reach.
#[derive(Clone, Debug, PartialEq)]
pub struct Opening {
    place: Place,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
enum Place {
    Block(Ipv4Net),
    Name(Domain),
}

impl FromStr for Opening {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        let (place, port) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let port = port.map(NonZeroU16::from_str).transpose().map_err(|_| RuleError::Opening)?;
        let place = match parse_block(place) {
            Some(IpNet::V4(block)) => Place::Block(block),
            _ => Place::Name(Domain::parse(place).ok_or(RuleError::Opening)?),
        };
        Ok(Self { place, port: port.map(NonZeroU16::get) })
    }
}

/// What any sandbox may reach at most: the public internet and the operator's openings.
pub struct Perimeter(Vec<Opening>);

impl Perimeter {
    pub fn new(openings: Vec<Opening>) -> Self {
        Self(openings)
    }

    /// Where the host finds what the guest calls `destination`. The guest has a loopback of its
    /// own, so its gateway's address stands for the host's.
    pub fn on_host(destination: SocketAddrV4) -> SocketAddrV4 {
        match *destination.ip() {
            HOST_ADDRESS => SocketAddrV4::new(Ipv4Addr::LOCALHOST, destination.port()),
            _ => destination,
        }
    }

    /// Whether `target` is open by its address. `elsewhere` says that it is another machine's.
    pub fn opens(&self, target: SocketAddrV4, elsewhere: bool) -> bool {
        let address = *target.ip();
        // Opening the cluster's network must not open the node's own services, nor metadata.
        let ordinary = elsewhere && !address.is_link_local();
        (ordinary && is_public(address))
            || self.places(Some(target.port())).any(|place| match place {
                Place::Block(block) if ordinary => block.contains(&address),
                Place::Block(block) => *block == address.into(),
                Place::Name(_) => false,
            })
    }

    /// The names whose addresses are open at `port`.
    pub fn names(&self, port: u16) -> impl Iterator<Item = &Domain> {
        self.places(Some(port)).filter_map(|place| match place {
            Place::Name(name) => Some(name),
            Place::Block(_) => None,
        })
    }

    /// Whether a guest may learn that `name` has `address`: the rest would map the private network.
    pub fn reveals(&self, name: &Domain, address: Ipv4Addr) -> bool {
        is_public(address)
            || address.is_loopback()
            || self.places(None).any(|place| match place {
                Place::Block(block) => block.contains(&address),
                Place::Name(opened) => opened == name,
            })
    }

    /// What is sure to be closed. The kernel refuses that at the SYN, so `connect` itself fails.
    pub fn outline(&self) -> Vec<Span> {
        let opened = self.0.iter().map(|opening| {
            let block = match opening.place {
                Place::Block(block) if block == Ipv4Addr::LOCALHOST.into() => HOST_ADDRESS.into(),
                Place::Block(block) => block,
                Place::Name(_) => Ipv4Net::default(),
            };
            Span { block, port: opening.port, fate: Fate::Relayed }
        });
        let closed = CLOSED.map(|block| Span { block, port: None, fate: Fate::Refused });
        let rest = Span { block: Ipv4Net::default(), port: None, fate: Fate::Relayed };
        opened.chain(closed).chain([rest]).collect()
    }

    fn places(&self, port: Option<u16>) -> impl Iterator<Item = &Place> {
        let at_port = move |opening: &&Opening| port.zip(opening.port).is_none_or(|(a, b)| a == b);
        self.0.iter().filter(at_port).map(|opening| &opening.place)
    }
}

fn is_public(address: Ipv4Addr) -> bool {
    !CLOSED.iter().any(|block| block.contains(&address))
}
