use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{QTYPE, ResourceRecord, TYPE};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::directory::{Directory, REMEMBERED_FOR};
use super::recent::Recent;
use super::upstream::{self, Reply};
use crate::rules::Domain;

const NAMES: usize = 1024;
const ADDRESSES_PER_NAME: usize = 64;
const QUERIES_AT_ONCE: usize = 32;
/// Also how long a failure is kept, so that a dead name in a policy does not slow every flow.
const MIN_TTL: Duration = Duration::from_secs(5);

/// One sandbox's lookups, both the guest's and those made to judge its flows.
pub struct Resolver {
    directory: Arc<Directory>,
    answers: Mutex<Recent<Domain, Answer>>,
    queries: Semaphore,
}

struct Answer {
    addresses: Vec<Ipv4Addr>,
    learnt: Instant,
    ttl: Duration,
}

impl Resolver {
    pub fn new(directory: Arc<Directory>) -> Self {
        let answers = Mutex::new(Recent::new(NAMES));
        Self { directory, answers, queries: Semaphore::new(QUERIES_AT_ONCE) }
    }

    /// The addresses of `name`, no older than their TTL.
    pub async fn addresses(&self, name: &Domain) -> Vec<Ipv4Addr> {
        if let Some(addresses) = self.fresh(name) {
            return addresses;
        }
        let _turn = self.queries.acquire().await;
        // Those ahead in the queue may have asked the same.
        match self.fresh(name) {
            Some(addresses) => addresses,
            None => addresses_in(&self.ask_and_record(name, TYPE::A.into()).await),
        }
    }

    /// The names that were lately seen to have `address`. Asks nobody.
    pub fn names_of(&self, address: Ipv4Addr) -> Vec<Domain> {
        let mut names = self.directory.names_of(address);
        // Other sandboxes can crowd a name out of the directory, but not out of these.
        for (name, answer) in self.answers.lock().iter() {
            if answer.addresses.contains(&address) && answer.learnt.elapsed() < REMEMBERED_FOR {
                names.push(name.clone());
            }
        }
        names
    }

    pub(super) async fn ask(&self, name: &Domain, kind: QTYPE) -> Reply {
        let _turn = self.queries.acquire().await;
        self.ask_and_record(name, kind).await
    }

    fn fresh(&self, name: &Domain) -> Option<Vec<Ipv4Addr>> {
        let answers = self.answers.lock();
        let answer = answers.get(name)?;
        (answer.learnt.elapsed() < answer.ttl).then(|| answer.addresses.clone())
    }

    async fn ask_and_record(&self, name: &Domain, kind: QTYPE) -> Reply {
        let reply = upstream::ask(&self.directory.servers, name, kind).await;
        if kind == TYPE::A.into() {
            let addresses = addresses_in(&reply);
            self.directory.record(name, &addresses);
            let ttl = reply.answers.iter().map(|record| record.ttl).min().unwrap_or(0);
            let ttl = Duration::from_secs(ttl.into()).clamp(MIN_TTL, REMEMBERED_FOR);
            let answer = Answer { addresses, learnt: Instant::now(), ttl };
            self.answers.lock().insert(name.clone(), answer);
        }
        reply
    }
}

fn addresses_in(reply: &Reply) -> Vec<Ipv4Addr> {
    reply.answers.iter().filter_map(address_in).take(ADDRESSES_PER_NAME).collect()
}

pub(super) fn address_in(record: &ResourceRecord) -> Option<Ipv4Addr> {
    match &record.rdata {
        RData::A(a) => Some(a.address.into()),
        _ => None,
    }
}
