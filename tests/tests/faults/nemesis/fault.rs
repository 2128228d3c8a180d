//! The kinds of fault, and how each begins and ends.

use std::time::Duration;

use coppice_tests::Party::{self, *};
use rand::{RngExt, rngs::SmallRng, seq::IndexedRandom};

use super::{Nemesis, flips::Replica, processes::Victim, proxy::Weather, space::Space};

/// Longer than a registration lasts.
const EXILE: Duration = Duration::from_secs(13);

pub type Undo = Box<dyn FnOnce(&mut Nemesis)>;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill(Party),
    /// SIGSTOP: its connections stay open and silent.
    Freeze(Party),
    Murder(Victim, Party),
    Cut(Party, Party),
    /// Cut off from all others until its registration has lapsed.
    Exile(Party),
    Bucket(Weather),
    Fill(Space, Party),
    Flip(Replica, Party),
}

use Fault::*;

impl Fault {
    pub fn one_of_each(random: &mut SmallRng) -> Vec<Self> {
        let pair: Vec<_> = Party::ALL.sample(random, 2).copied().collect();
        let frozen = *Party::ALL.choose(random).expect("there are parties");
        let needed = *[Etcd, Snapshotd, Gateway(1), Gateway(2)].choose(random).expect("as above");
        let mut either = || random.random_range(1..=2);
        vec![
            Kill(Etcd),
            Kill(Kafka),
            Kill(S3),
            Kill(Snapshotd),
            Kill(Scheduler(either())),
            Kill(Gateway(either())),
            Kill(Node(1)),
            Kill(Node(2)),
            Freeze(frozen),
            Murder(Victim::Hypervisor, Node(either())),
            Murder(Victim::Keeper, Node(either())),
            Murder(Victim::DiskServer, Node(either())),
            Murder(Victim::Machine, Node(either())),
            Cut(pair[0], pair[1]),
            Cut(Node(either()), needed),
            Exile(Node(either())),
            Bucket(Weather::Errors),
            Bucket(Weather::Stalls),
            Bucket(Weather::ShortReads),
            Fill(Space::Disk, Node(either())),
            Fill(Space::Tmpfs, Node(either())),
            Flip(Replica::Cached, Node(either())),
            Flip(Replica::Piece, Node(either())),
            Flip(Replica::Stored, Node(1)),
        ]
    }

    /// Those whose processes it needs to itself.
    pub fn parties(self) -> Vec<Party> {
        match self {
            Murder(Victim::Hypervisor, _) => vec![Node(1), Node(2)],
            Kill(party) | Freeze(party) | Murder(_, party) | Fill(_, party) => vec![party],
            Bucket(_) => vec![S3],
            Flip(..) => vec![Etcd, S3],
            Cut(..) | Exile(_) => vec![],
        }
    }

    pub fn kind(self) -> String {
        match self {
            Kill(party) => format!("kill {}", party.role()),
            Freeze(_) => "freeze".into(),
            Murder(victim, _) => format!("kill {victim:?}"),
            Cut(..) => "partition".into(),
            Exile(_) => "exile".into(),
            Bucket(weather) => format!("S3 {weather:?}"),
            Fill(space, _) => format!("full {space:?}"),
            Flip(replica, _) => format!("flip {replica:?}"),
        }
    }

    /// Mostly short, so that work goes on. Some partitions outlast TCP's patience.
    pub fn duration(self, random: &mut SmallRng) -> Duration {
        Duration::from_millis(match self {
            Exile(_) => return EXILE,
            Flip(..) => 0,
            Cut(..) => random.random_range(1000..8000),
            Kill(_) | Murder(..) => random.random_range(0..1500),
            Freeze(_) | Bucket(_) | Fill(..) => random.random_range(1000..4000),
        })
    }
}

impl Nemesis {
    /// `None` if there was nothing to hit.
    pub(super) fn begin(&mut self, fault: Fault) -> Option<Undo> {
        Some(match fault {
            Kill(party) => {
                self.cluster.kill(party);
                Box::new(move |it| it.revive(party))
            }
            Freeze(party) => {
                self.cluster.daemon(party).freeze();
                Box::new(move |it| it.cluster.daemon(party).thaw())
            }
            Murder(victim @ Victim::Hypervisor, node) => {
                self.murder(victim, node).or_else(|| self.murder(victim, node.other()))?
            }
            Murder(victim, node) => self.murder(victim, node)?,
            Cut(one, other) => {
                self.cluster.cut(one, other);
                Box::new(move |it| it.cluster.mend(one, other))
            }
            Exile(node) => {
                self.cluster.partition(node);
                Box::new(move |it| it.cluster.heal(node))
            }
            Bucket(weather) => {
                self.proxy.set(weather);
                Box::new(|it| it.proxy.set(Weather::Fair))
            }
            Fill(space, node) => self.fill(space, node),
            Flip(replica, node) => {
                self.flip(replica, node).or_else(|| self.flip(replica, node.other()))?;
                nothing()
            }
        })
    }

    pub(super) fn revive(&mut self, party: Party) {
        self.cluster.start_in_background(party);
        self.starting.extend(Party::services().find(|&service| service == party));
    }
}

pub fn nothing() -> Undo {
    Box::new(|_| {})
}
