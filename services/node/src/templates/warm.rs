//! Restored guests that wait for the templates in use. Only booted copies have them: a user's own
//! processes must not run before a sandbox is asked for.

use std::{collections::VecDeque, time::SystemTime};

use coppice_proto::{internal::SnapshotRecord, time};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tonic::Result;

use crate::{Node, demand::Demand, guest::Guest, slots::RETRY_AFTER};

const MAX_POOLS: usize = 4;
const MAX_REMEMBERED: usize = 256;

#[derive(Default)]
pub struct Pools {
    /// Most recently used first.
    pools: Mutex<VecDeque<Pool>>,
    /// The copies lately used. One that is used only once, as a build's steps are, gets no pool.
    seen: Mutex<VecDeque<(String, SystemTime)>>,
    changed: Notify,
}

struct Pool {
    copy: SnapshotRecord,
    guests: VecDeque<Guest>,
    demand: Demand,
}

impl Pools {
    fn seen_before(&self, copy_id: &str) -> bool {
        let mut seen = self.seen.lock();
        let earlier =
            seen.iter().position(|(id, _)| id == copy_id).and_then(|index| seen.remove(index));
        seen.push_front((copy_id.into(), SystemTime::now()));
        seen.truncate(MAX_REMEMBERED);
        earlier.is_some()
    }
}

impl Node {
    pub(super) fn keep_warm(&self, copy: &SnapshotRecord) {
        if !self.templates.warm.seen_before(copy.id()) {
            return;
        }
        let mut pools = self.templates.warm.pools.lock();
        let known = pools.iter().position(|pool| pool.copy.id() == copy.id());
        let pool = known.and_then(|index| pools.remove(index));
        pools.push_front(pool.unwrap_or_else(|| Pool {
            copy: copy.clone(),
            guests: VecDeque::new(),
            demand: Demand::new(self.config.warm_guests),
        }));
        if pools.len() > MAX_POOLS {
            self.discard(pools.pop_back().into_iter().flat_map(|pool| pool.guests));
        }
        self.templates.warm.changed.notify_one();
    }

    /// When it was made, if no later use is remembered.
    pub(crate) fn last_use(&self, copy: &SnapshotRecord) -> SystemTime {
        let used =
            self.templates.warm.seen.lock().iter().find(|(id, _)| id == copy.id()).map(|it| it.1);
        used.unwrap_or_else(|| time::system(copy.snapshot.as_ref().and_then(|it| it.created_at)))
    }

    pub(crate) fn take_warm_guest(&self, copy_id: &str) -> Option<Guest> {
        let mut pools = self.templates.warm.pools.lock();
        let pool = pools.iter_mut().find(|pool| pool.copy.id() == copy_id)?;
        pool.demand.note_use();
        self.templates.warm.changed.notify_one();
        loop {
            let guest = pool.guests.pop_front()?;
            if guest.machine.exit().is_none() {
                return Some(guest);
            }
            self.discard([guest]);
        }
    }

    pub(crate) fn warm_copies(&self) -> Vec<String> {
        self.templates.warm.pools.lock().iter().map(|pool| pool.copy.id().into()).collect()
    }

    pub(crate) fn drop_warm_guests(&self, copy_id: &str) {
        let mut pools = self.templates.warm.pools.lock();
        let known = pools.iter().position(|pool| pool.copy.id() == copy_id);
        self.discard(
            known.and_then(|index| pools.remove(index)).into_iter().flat_map(|pool| pool.guests),
        );
    }

    /// Also has the fillers look again.
    pub(crate) fn shrink_warm_pools(&self, size: fn(&Demand) -> usize) {
        for pool in self.templates.warm.pools.lock().iter_mut() {
            self.discard(pool.guests.split_off(size(&pool.demand).min(pool.guests.len())));
        }
        self.templates.warm.changed.notify_one();
    }

    pub(crate) async fn keep_warm_guests(self) {
        while let Some(copy) = self.stopping.run_until_cancelled(self.guest_wanted()).await {
            match self.warm_guest(&copy).await {
                Ok(guest) => self.add_to_pool(copy.id(), guest),
                Err(error) => {
                    tracing::warn!("warming a guest: {}", error.message());
                    self.drop_warm_guests(copy.id());
                    self.stopping.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await;
                }
            }
        }
        let pools = std::mem::take(&mut *self.templates.warm.pools.lock());
        join_all(pools.into_iter().flat_map(|pool| pool.guests).map(Guest::destroy)).await;
    }

    async fn guest_wanted(&self) -> SnapshotRecord {
        let Pools { pools, changed, .. } = &self.templates.warm;
        loop {
            self.pace.lull().await;
            if let Some(pool) =
                pools.lock().iter().find(|pool| pool.guests.len() < pool.demand.wanted())
                && self.admission.has_memory_for_pools()
            {
                return pool.copy.clone();
            }
            changed.notified().await;
        }
    }

    async fn warm_guest(&self, copy: &SnapshotRecord) -> Result<Guest> {
        let mut guest = Guest::start(self, &copy.manifest.clone().unwrap_or_default()).await?;
        let warmed = guest.warm_up(copy.defaults.clone()).await;
        guest.keep_if(warmed).await
    }

    fn add_to_pool(&self, copy_id: &str, guest: Guest) {
        match self.templates.warm.pools.lock().iter_mut().find(|pool| pool.copy.id() == copy_id) {
            Some(pool) => pool.guests.push_back(guest),
            None => self.discard([guest]),
        }
    }

    fn discard(&self, guests: impl IntoIterator<Item = Guest>) {
        for guest in guests {
            self.tasks.spawn(guest.destroy());
        }
    }
}
