//! How services register, find each other and elect a leader. It all goes through the records, so
//! one machine and a cluster differ only in their `Dial`.

mod any;
mod election;
mod leader;
mod membership;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use coppice_proto::{Link, Reason, Role, internal::Registration, refusals::node_unreachable};
use coppice_records::{Key, Mirror, Records, Revision, Stored, keys};
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::Result;

pub use election::{Candidate, Term};
pub use leader::standing_by;
pub use membership::{Membership, join};

/// Makes the link to a registered service. It must not wait for a connection.
pub type Dial = Arc<dyn Fn(Role, &Registration) -> Link + Send + Sync>;

/// How long a call waits for a service that nobody provides just now.
const PATIENCE: Duration = Duration::from_secs(5);
/// Between attempts on a store or a service that has just failed.
const RETRY_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Peers(Arc<Directory>);

struct Directory {
    registrations: Mirror<Registration>,
    /// Apart, so that a call which watches it does not hear of every node.
    leader: Mirror<Registration>,
    dial: Dial,
    contacts: Mutex<HashMap<Revision, Arc<Contact>>>,
    turn: AtomicUsize,
}

/// What is known of one registration.
struct Contact {
    key: Key<Registration>,
    link: Link,
    failed_at: Mutex<Option<Instant>>,
}

impl Peers {
    pub async fn new(records: &Records, dial: Dial) -> Result<Self> {
        let registrations = records.mirror(&keys::services()).await?;
        let leader = records.mirror(&keys::leader()).await?;
        let (contacts, turn) = Default::default();
        Ok(Self(Arc::new(Directory { registrations, leader, dial, contacts, turn })))
    }

    /// Follows the leader. A call waits a few seconds for one.
    pub fn scheduler(&self) -> Link {
        let peers = self.clone();
        Link::new(tower::service_fn(move |request| leader::call(peers.clone(), request)))
    }

    /// Spreads calls over the instances that accept connections.
    pub fn snapshotd(&self) -> Link {
        let peers = self.clone();
        Link::new(tower::service_fn(move |request| {
            any::call(peers.clone(), Role::Snapshotd, request)
        }))
    }

    pub fn node(&self, id: &str) -> Result<Link> {
        self.link(Role::Node, id).ok_or_else(|| node_unreachable(id))
    }

    /// That node if it is registered, and otherwise any that accepts connections.
    pub fn node_or_any(&self, id: &str) -> Result<Link> {
        if let Some(link) = self.link(Role::Node, id) {
            return Ok(link);
        }
        if self.registered(Role::Node).is_empty() {
            return Err(none_in_reach(Role::Node));
        }
        let peers = self.clone();
        Ok(Link::new(tower::service_fn(move |request| {
            any::call(peers.clone(), Role::Node, request)
        })))
    }

    pub fn gateway(&self, id: &str) -> Result<Link> {
        let gone = || Reason::Unavailable.error(format!("gateway {id} is out of reach"));
        self.link(Role::Gateway, id).ok_or_else(gone)
    }

    /// In the order of their ids. Of the schedulers, only the leader is registered.
    pub fn registered(&self, role: Role) -> Vec<Arc<Stored<Registration>>> {
        self.0.registrations.under(&key_of(role, ""))
    }

    /// Returns once every service that registered before this call is known.
    pub async fn caught_up(&self) -> Result<()> {
        self.0.registrations.caught_up().await
    }

    fn link(&self, role: Role, id: &str) -> Option<Link> {
        let registration = self.0.registrations.get(&key_of(role, id))?;
        Some(self.contact(role, &registration).link.clone())
    }

    /// Each registration is a commit of its own, so its revision names it.
    fn contact(&self, role: Role, registration: &Stored<Registration>) -> Arc<Contact> {
        if let Some(known) = self.0.contacts.lock().get(&registration.revision) {
            return known.clone();
        }
        let key = key_of(role, &registration.value.id);
        let link = (self.0.dial)(role, &registration.value);
        let contact = Arc::new(Contact { key, link, failed_at: Mutex::default() });
        let mut contacts = self.0.contacts.lock();
        contacts.retain(|&revision, contact| {
            self.0.registrations.get(&contact.key).is_some_and(|it| it.revision == revision)
        });
        contacts.entry(registration.revision).or_insert(contact).clone()
    }

    fn next_turn(&self) -> usize {
        self.0.turn.fetch_add(1, Ordering::Relaxed)
    }
}

fn key_of(role: Role, id: &str) -> Key<Registration> {
    match role {
        Role::Gateway => keys::gateway(id),
        Role::Node => keys::node(id),
        Role::Scheduler => keys::leader(),
        Role::Snapshotd => keys::snapshotd(id),
    }
}

fn none_in_reach(role: Role) -> tonic::Status {
    Reason::Unavailable.error(format!("no {} is in reach", role.name()))
}

/// Returns once the mirror shows `key` as `wanted` would have it.
async fn until(
    mirror: &Mirror<Registration>,
    key: &Key<Registration>,
    wanted: impl Fn(Option<Revision>) -> bool,
) {
    let mut changes = mirror.changes();
    loop {
        changes.next().await;
        if wanted(mirror.get(key).map(|stored| stored.revision)) {
            return;
        }
    }
}
