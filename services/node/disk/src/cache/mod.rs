//! The node's sealed layers.
//!
//! A layer serves reads from the moment it is sealed. Behind that, it is packed into
//! `writable/`, synced, and only then renamed into `layers/`. So whatever is in `layers/` is whole,
//! also after a power loss, and whatever is in `writable/` at the start is rubbish.
//! A layer that is not here is read from storage, piece by piece.

mod blob;
mod blocks;
mod descriptors;
mod entry;
mod figures;
mod remote;
mod settle;
mod transfer;
mod trim;

use std::{
    collections::HashMap,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::Arc,
};

use coppice_layers::Layer;
use coppice_proto::{Link, Reason, ids};
use parking_lot::Mutex;
use tempfile::TempPath;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::transfer::layer_error;
use self::{
    blocks::Blocks,
    descriptors::Descriptors,
    entry::{Entry, Home, State},
    figures::Figures,
    remote::Remote,
    settle::Settler,
};

/// The most descriptors for settled layers, and again for unsettled ones.
const MAX_DESCRIPTORS: u64 = 4096;
const UPLOADS: usize = 8;

pub struct Cache {
    home: Arc<Home>,
    remote: Arc<Remote>,
    /// The cache's directory, locked against other servers.
    lock: File,
    /// Each with the number of its pins.
    entries: Mutex<HashMap<String, (Arc<Entry>, usize)>>,
    /// A permit for each layer that is not in `layers/` yet.
    backlog: Arc<Semaphore>,
    settler: Settler,
    uploads: Semaphore,
}

impl Cache {
    pub fn open(
        directory: &Path,
        limit: u64,
        store: Link,
        open_files: u64,
    ) -> io::Result<Arc<Self>> {
        let (layers, scratch) = (directory.join("layers"), directory.join("writable"));
        let create = |path| DirBuilder::new().recursive(true).mode(0o700).create(path);
        create(&layers)?;
        let lock = File::open(directory)?;
        lock.try_lock().map_err(|error| match error {
            fs::TryLockError::WouldBlock => io::Error::other("another disk server is using it"),
            fs::TryLockError::Error(error) => error,
        })?;
        if scratch.exists() {
            fs::remove_dir_all(&scratch)?;
        }
        create(&scratch)?;

        let figures = Figures::new(limit);
        let blocks = Blocks::create(&directory.join("pieces"), figures.piece_bytes.clone())?;
        let remote = Arc::new(Remote::new(store, blocks, limit, figures));
        let open_files = MAX_DESCRIPTORS.min(open_files / 4) as usize;
        let descriptors = Descriptors::new(open_files);
        let home = Arc::new(Home { layers, scratch, descriptors, remote: remote.clone() });

        let mut entries = HashMap::new();
        for file in fs::read_dir(&home.layers)? {
            let file = file?;
            if let Some(id) = file.file_name().to_str().filter(|name| ids::is_layer(name)) {
                let state = State::Kept(file.metadata()?.len());
                entries.insert(id.to_owned(), (Entry::new(id, &home, state, None), 0));
            }
        }
        let inherited = entries.keys().cloned().collect();
        let cache = Arc::new(Self {
            home,
            remote,
            lock,
            entries: Mutex::new(entries),
            backlog: Arc::new(Semaphore::new(open_files)),
            settler: Settler::default(),
            uploads: Semaphore::new(UPLOADS),
        });
        cache.settler.run_until_closed(cache.clone().trim_forever(inherited));
        Ok(cache)
    }

    /// Waits for the layers that are still on their way into `layers/`.
    pub async fn close(&self) {
        self.settler.finish().await;
        self.remote.blocks.shrink_to(0);
        let _ = self.lock.unlock();
    }

    /// The directory for files that need not outlive the server.
    pub fn scratch(&self) -> &Path {
        &self.home.scratch
    }

    /// Keeps a layer from eviction, whether or not it is here yet.
    pub fn pin(self: &Arc<Self>, id: &str) -> Pin {
        self.pin_or_insert(id, State::Absent, None)
    }

    fn pin_or_insert(self: &Arc<Self>, id: &str, state: State, layer: Option<Arc<Layer>>) -> Pin {
        let mut entries = self.entries.lock();
        let new = || (Entry::new(id, &self.home, state, layer), 0);
        let (entry, pins) = entries.entry(id.into()).or_insert_with(new);
        *pins += 1;
        Pin { cache: self.clone(), entry: entry.clone() }
    }

    /// Makes sure that so many new layers can be added.
    pub fn reserve(self: &Arc<Self>, layers: usize) -> tonic::Result<Room> {
        let permits = self.backlog.clone().try_acquire_many_owned(layers as u32).map_err(|_| {
            Reason::NoCapacity.error("too many sealed layers are waiting for the node's disk")
        })?;
        Ok(Room { cache: self.clone(), permits })
    }

    pub fn idle(&self) -> Vec<String> {
        let entries = self.entries.lock();
        entries.iter().filter(|(_, (_, pins))| *pins == 0).map(|(id, _)| id.clone()).collect()
    }

    /// Removes a layer if it is idle. Freeing its space is slow, and waits for the result's drop.
    pub fn evict(&self, id: &str) -> Option<impl Sized + use<>> {
        let mut entries = self.entries.lock();
        let (entry, 0) = entries.get(id)? else { return None };
        // Under the lock, so that the name is gone before a fetch can bring it back.
        let file = entry.remove();
        Some((file, entries.remove(id)))
    }
}

pub struct Room {
    cache: Arc<Cache>,
    permits: OwnedSemaphorePermit,
}

impl Room {
    /// Gives a newly sealed layer an id.
    pub fn add(&mut self, layer: Arc<Layer>) -> Pin {
        self.insert(layer, State::Unpacked)
    }

    pub fn add_packed(&mut self, layer: Arc<Layer>, file: TempPath) -> Pin {
        self.insert(layer, State::Packed(file))
    }

    fn insert(&mut self, layer: Arc<Layer>, state: State) -> Pin {
        let permit = self.permits.split(1).expect("the caller reserved enough");
        let pin = self.cache.pin_or_insert(&ids::layer(), state, Some(layer));
        self.cache.settle(&pin.entry, permit);
        pin
    }
}

pub struct Pin {
    cache: Arc<Cache>,
    entry: Arc<Entry>,
}

impl Pin {
    pub fn id(&self) -> &str {
        &self.entry.id
    }

    pub fn is_remote(&self) -> bool {
        self.entry.is_remote()
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut entries = self.cache.entries.lock();
        let (_, pins) = entries.get_mut(self.id()).expect("a pinned entry is never removed");
        *pins -= 1;
        if *pins == 0 && self.entry.is_absent() {
            entries.remove(self.id());
        }
    }
}
