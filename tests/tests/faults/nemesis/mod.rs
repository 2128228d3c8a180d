//! Deals faults from a shuffled deck, a few at a time, at the pace of the workload.

mod fault;
mod flips;
mod processes;
mod proxy;
mod space;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::sleep,
    time::{Duration, Instant},
};

use coppice_tests::{Cluster, Party};
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::SliceRandom};

use self::{fault::Fault, proxy::Proxy};
pub use self::{processes::guests, space::private_mounts};
use crate::{
    model::{Broken, Verdict},
    world::{NEMESIS, World},
};

const AT_ONCE: usize = 3;
const AIM_FOR: Duration = Duration::from_millis(700);

pub struct Nemesis {
    pub cluster: Cluster,
    world: Arc<World>,
    proxy: Proxy,
    random: SmallRng,
    /// The next comes last.
    deck: Vec<Fault>,
    /// With when each ends, and how.
    active: Vec<(Fault, Instant, fault::Undo)>,
    starting: Vec<Party>,
    /// Those of `base`. Damage to them would excuse everything.
    first_layers: Vec<String>,
}

impl Nemesis {
    /// Puts a proxy before S3, and gives each node a disk that can be filled.
    pub fn new(mut cluster: Cluster, world: Arc<World>, seed: u64, faults: u64) -> Self {
        let proxy = Proxy::start(&cluster);
        cluster.set_variable("COPPICE_S3__ENDPOINT", &proxy.url);
        cluster.restart(Party::Snapshotd);
        for node in [1, 2].map(Party::Node) {
            cluster.stop(node);
            space::give_disk(&cluster, node);
            cluster.start_again(node);
        }
        let (mut random, mut deck) = (SmallRng::seed_from_u64(seed), Vec::new());
        while deck.len() < faults as usize {
            let mut pack = Fault::one_of_each(&mut random);
            pack.shuffle(&mut random);
            deck.extend(pack);
        }
        deck.truncate(faults as usize);
        let first_layers = cluster.layers();
        let (active, starting) = Default::default();
        Self { cluster, world, proxy, random, deck, active, starting, first_layers }
    }

    pub fn undealt(&self) -> u64 {
        self.deck.len() as u64
    }

    pub fn is_finished(&self) -> bool {
        self.deck.is_empty() && self.active.is_empty() && self.starting.is_empty()
    }

    /// Ends the faults that are over, and begins the next if it `is_due` and its parties are free.
    pub fn act(&mut self, is_due: bool) -> Verdict {
        while let Some(index) = self.active.iter().position(|it| it.1 <= Instant::now()) {
            let (fault, _, undo) = self.active.remove(index);
            undo(self);
            self.world.note(NEMESIS, format_args!("end of {fault:?}"));
        }
        self.supervise()?;
        let is_free = |party: &Party| !self.is_struck(*party) && !self.starting.contains(party);
        let next = self.deck.last().filter(|it| it.parties().iter().all(is_free));
        if let Some(&fault) = next.filter(|_| is_due && self.active.len() < AT_ONCE) {
            self.deck.pop();
            self.aim();
            self.world.note(NEMESIS, format_args!("{fault:?}"));
            let undo = self.begin(fault);
            let missed = if undo.is_some() { "" } else { " that found no target" };
            self.world.count(format!("faults{missed}: {}", fault.kind()));
            let end = Instant::now() + fault.duration(&mut self.random);
            self.active.extend(undo.map(|undo| (fault, end, undo)));
        }
        Ok(())
    }

    fn is_struck(&self, party: Party) -> bool {
        self.active.iter().any(|(fault, ..)| fault.parties().contains(&party))
    }

    /// A service may give up on a start in the middle of an outage, as systemd starts it again.
    /// Once it is ready, it must stay.
    fn supervise(&mut self) -> Verdict {
        self.starting.retain(|&service| !self.cluster.is_ready(service));
        for service in Party::services() {
            if self.is_struck(service) || self.cluster.is_running(service) {
                continue;
            }
            if !self.starting.contains(&service) {
                return Err(Broken::Lost.because(format!("{service} ended by itself")));
            }
            self.world.note(NEMESIS, format_args!("{service} failed to start"));
            self.world.count("starts of a service that failed");
            self.cluster.kill(service);
            self.cluster.start_in_background(service);
        }
        Ok(())
    }

    /// Waits for a moment shortly after a capture, restore or deletion has begun.
    fn aim(&mut self) {
        let (began, before) = (Instant::now(), self.world.transitions.load(Relaxed));
        while self.world.transitions.load(Relaxed) == before && began.elapsed() < AIM_FOR {
            sleep(Duration::from_millis(5));
        }
        sleep(Duration::from_millis(self.random.random_range(0..20_u64).pow(2)));
    }
}
