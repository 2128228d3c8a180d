use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

/// One machine of a cluster. Schedulers, gateways and nodes are numbered 1 and 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    Etcd,
    Kafka,
    S3,
    Scheduler(u8),
    Snapshotd,
    Gateway(u8),
    Node(u8),
}

use Party::*;

impl Party {
    pub const ALL: [Self; 10] = [
        Etcd,
        Kafka,
        S3,
        Scheduler(1),
        Scheduler(2),
        Snapshotd,
        Gateway(1),
        Gateway(2),
        Node(1),
        Node(2),
    ];
    pub const GATEWAYS: [Self; 2] = [Gateway(1), Gateway(2)];

    /// Those that run Coppice's own programs.
    pub fn services() -> impl DoubleEndedIterator<Item = Self> {
        Self::ALL.into_iter().filter(|party| !matches!(party, Etcd | Kafka | S3))
    }

    /// The other scheduler, gateway or node.
    pub fn other(self) -> Self {
        match self {
            Scheduler(number) => Scheduler(3 - number),
            Gateway(number) => Gateway(3 - number),
            Node(number) => Node(3 - number),
            _ => panic!("there is only one {self}"),
        }
    }

    /// As in a service's certificate, program and table of settings.
    pub fn role(self) -> &'static str {
        match self {
            Etcd => "etcd",
            Kafka => "kafka",
            S3 => "s3",
            Scheduler(_) => "scheduler",
            Snapshotd => "snapshotd",
            Gateway(_) => "gateway",
            Node(_) => "node",
        }
    }

    pub fn ip(self) -> IpAddr {
        let place = Self::ALL.iter().position(|&party| party == self).expect("no such party");
        [10, 77, 0, 10 + place as u8].into()
    }

    /// Where a service takes the others' calls: its default port.
    pub fn address(self) -> SocketAddr {
        let port = match self {
            Gateway(_) => 7710,
            Scheduler(_) => 7711,
            Snapshotd => 7712,
            Node(_) => 7713,
            _ => panic!("{self} is no service of Coppice"),
        };
        (self.ip(), port).into()
    }
}

impl fmt::Display for Party {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Scheduler(number) | Gateway(number) | Node(number) => {
                write!(formatter, "{}-{number}", self.role())
            }
            _ => formatter.write_str(self.role()),
        }
    }
}
