//! How many records name each layer, counted from mirrors.
//!
//! The mirrors are not at one revision, so a name that moves from a snapshot to a sandbox can be in
//! neither for a moment. A count of zero is therefore only a suspicion. It is confirmed by waiting
//! until every mirror has passed the store's present revision: if the count stayed at zero all the
//! while, no record named the layer at that revision.

use std::collections::HashMap;

use coppice_proto::internal::{CacheRecord, Manifest, SandboxRecord, SnapshotRecord};
use coppice_records::{Change, Changes, Mirror, Records, keys};
use parking_lot::{Mutex, MutexGuard};
use tonic::Result;

/// Past this, they are forgotten until the next listing of the bucket.
const MAX_SUSPECTS: usize = 1 << 20;

/// Counts the events of a `Tally`.
pub type Tick = u64;

pub struct References {
    sandboxes: Mirror<SandboxRecord>,
    snapshots: Mirror<SnapshotRecord>,
    uploads: Mirror<CacheRecord>,
    tally: Mutex<Tally>,
}

struct Tally {
    sandboxes: Counts<SandboxRecord>,
    snapshots: Counts<SnapshotRecord>,
    uploads: Counts<CacheRecord>,
    suspects: Suspects,
}

struct Counts<T> {
    changes: Changes<T>,
    layers_of: fn(&T) -> Vec<&String>,
    counts: HashMap<String, usize>,
}

#[derive(Default)]
struct Suspects {
    /// Layers without a name, and when each lost its last or was found in the bucket.
    since: HashMap<String, Tick>,
    now: Tick,
    /// When some of that was last missed.
    blind_at: Tick,
}

impl References {
    pub async fn new(records: &Records, snapshots: Mirror<SnapshotRecord>) -> Result<Self> {
        let sandboxes = records.mirror(&keys::sandboxes()).await?;
        let uploads = records.mirror(&keys::build_caches()).await?;
        let tally = Mutex::new(Tally {
            sandboxes: Counts::new(&sandboxes, |it| layers(&it.head)),
            snapshots: Counts::new(&snapshots, |it| layers(&it.manifest)),
            uploads: Counts::new(&uploads, |it| vec![&it.layer_id]),
            suspects: Suspects::default(),
        });
        Ok(Self { sandboxes, snapshots, uploads, tally })
    }

    /// As far as the mirrors know.
    pub fn is_named(&self, id: &str) -> bool {
        self.tally().is_named(id)
    }

    /// Those of `layers` that no record named at one moment during this call. It may miss some.
    pub async fn unnamed(&self, mut layers: Vec<String>) -> Result<Vec<String>> {
        let began = {
            let tally = self.tally();
            layers.retain(|id| !tally.is_named(id));
            tally.suspects.now
        };
        if layers.is_empty() {
            return Ok(layers);
        }
        let Self { sandboxes, snapshots, uploads, .. } = self;
        tokio::try_join!(sandboxes.caught_up(), snapshots.caught_up(), uploads.caught_up())?;
        let tally = self.tally();
        let Suspects { since, blind_at, .. } = &tally.suspects;
        let was_quiet = |id: &String| since.get(id).unwrap_or(&0).max(blind_at) <= &began;
        layers.retain(|id| !tally.is_named(id) && was_quiet(id));
        Ok(layers)
    }

    pub fn suspect(&self, id: &str) {
        let mut tally = self.tally();
        if !tally.is_named(id) {
            tally.suspects.add(id);
        }
    }

    /// Up to `count` layers that may be garbage.
    pub fn suspects(&self, count: usize) -> Vec<(String, Tick)> {
        let tally = self.tally();
        tally.suspects.since.iter().take(count).map(|(id, since)| (id.clone(), *since)).collect()
    }

    /// For a suspect that was removed. One that has been suspected again meanwhile stays.
    pub fn dismiss(&self, id: &str, since: Tick) {
        let suspects = &mut self.tally().suspects.since;
        if suspects.get(id) == Some(&since) {
            suspects.remove(id);
        }
    }

    /// It changes whenever suspects may have been missed. Asking keeps the counts from falling behind.
    pub fn blind_at(&self) -> Tick {
        self.tally().suspects.blind_at
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        let mut guard = self.tally.lock();
        let tally = &mut *guard;
        let mut touched = Vec::new();
        let is_whole = tally.sandboxes.update(&mut touched)
            & tally.snapshots.update(&mut touched)
            & tally.uploads.update(&mut touched);
        for id in touched {
            if tally.is_named(&id) {
                tally.suspects.since.remove(&id);
            } else {
                tally.suspects.add(&id);
            }
        }
        if !is_whole {
            tally.suspects.go_blind();
        }
        guard
    }
}

impl Tally {
    fn is_named(&self, id: &str) -> bool {
        [&self.sandboxes.counts, &self.snapshots.counts, &self.uploads.counts]
            .iter()
            .any(|counts| counts.contains_key(id))
    }
}

impl<T> Counts<T> {
    fn new(mirror: &Mirror<T>, layers_of: fn(&T) -> Vec<&String>) -> Self {
        Self { changes: mirror.changes(), layers_of, counts: HashMap::new() }
    }

    /// Notes the layers whose count left or reached zero. Says whether it saw every change.
    fn update(&mut self, touched: &mut Vec<String>) -> bool {
        let mut is_whole = true;
        while let Some(change) = self.changes.try_next() {
            let (old, new) = match change {
                Change::Record { old, new, .. } => (old, Vec::from_iter(new)),
                Change::StartOver(all) => {
                    is_whole = false;
                    touched.extend(self.counts.drain().map(|(id, _)| id));
                    (None, all)
                }
            };
            for id in new.iter().flat_map(|it| (self.layers_of)(&it.value)) {
                if let Some(count) = self.counts.get_mut(id) {
                    *count += 1;
                } else {
                    self.counts.insert(id.clone(), 1);
                    touched.push(id.clone());
                }
            }
            for id in old.iter().flat_map(|it| (self.layers_of)(&it.value)) {
                match self.counts.get_mut(id) {
                    Some(count @ 2..) => *count -= 1,
                    _ => touched.extend(self.counts.remove_entry(id).map(|(id, _)| id)),
                }
            }
        }
        is_whole
    }
}

impl Suspects {
    fn add(&mut self, id: &str) {
        if self.since.len() >= MAX_SUSPECTS {
            self.since.clear();
            self.go_blind();
        }
        self.now += 1;
        if coppice_proto::ids::is_layer(id) {
            self.since.insert(id.into(), self.now);
        }
    }

    fn go_blind(&mut self) {
        self.now += 1;
        self.blind_at = self.now;
    }
}

fn layers(manifest: &Option<Manifest>) -> Vec<&String> {
    manifest.iter().flat_map(Manifest::layers).collect()
}
