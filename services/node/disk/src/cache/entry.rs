//! One layer's file, and the steps that take it into `layers/` and out. All of them block.

use std::{
    fs::{self, File},
    io, mem,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use coppice_layers::{Error, Layer};
use parking_lot::Mutex;
use tempfile::TempPath;
use tokio::sync::OnceCell;

use super::{blob::Blob, descriptors::Descriptors, remote::Remote};

/// What all entries share.
pub struct Home {
    pub layers: PathBuf,
    pub scratch: PathBuf,
    pub descriptors: Arc<Descriptors>,
    pub remote: Arc<Remote>,
}

pub struct Entry {
    pub id: String,
    pub layer: OnceCell<Arc<Layer>>,
    /// Set once layer storage is known to have it.
    pub stored: OnceCell<()>,
    pub blob: Arc<Blob>,
    home: Arc<Home>,
    state: Mutex<State>,
    packing: Mutex<()>,
}

pub enum State {
    /// Not looked for yet, or evicted.
    Absent,
    /// Sealed here, and still served from where its data happened to be.
    Unpacked,
    /// A whole file, but not synced.
    Packed(TempPath),
    /// In `layers/`, with this size.
    Kept(u64),
    /// Read from storage by pieces.
    Remote,
}

impl Entry {
    pub fn new(id: &str, home: &Arc<Home>, state: State, layer: Option<Arc<Layer>>) -> Arc<Self> {
        let entry = Self {
            id: id.into(),
            layer: OnceCell::new_with(layer),
            stored: OnceCell::new(),
            blob: Blob::new(id, home.remote.clone()),
            home: home.clone(),
            state: Mutex::new(state),
            packing: Mutex::new(()),
        };
        if let State::Kept(bytes) = *entry.state.lock() {
            entry.use_file(bytes);
        }
        Arc::new(entry)
    }

    pub fn is_absent(&self) -> bool {
        matches!(*self.state.lock(), State::Absent)
    }

    pub fn is_kept(&self) -> bool {
        matches!(*self.state.lock(), State::Kept(_))
    }

    pub fn is_remote(&self) -> bool {
        matches!(*self.state.lock(), State::Remote)
    }

    /// Opens the file that an earlier server left, or else the layer in storage.
    pub fn open(&self) -> Result<Layer, Error> {
        if self.is_kept() {
            match Layer::open(self.blob.clone()) {
                Err(error @ Error::Damaged(_)) => {
                    tracing::warn!(layer = self.id, %error, "dropping a cached layer");
                    self.remove();
                }
                outcome => return outcome,
            }
        }
        let layer =
            Layer::open(self.blob.clone()).inspect_err(|_| drop(self.blob.drop_pieces()))?;
        *self.state.lock() = State::Remote;
        let _ = self.stored.set(());
        self.home.remote.grown.notify_one();
        Ok(layer)
    }

    pub fn pack(&self) -> io::Result<()> {
        let _alone = self.packing.lock();
        if !matches!(*self.state.lock(), State::Unpacked) {
            return Ok(());
        }
        let file = self.open_layer().pack(&self.home.scratch)?;
        if let state @ State::Unpacked = &mut *self.state.lock() {
            *state = State::Packed(file);
        }
        Ok(())
    }

    /// Syncs the file, moves it into `layers/`, and gives up its descriptor.
    pub fn keep(&self) -> io::Result<()> {
        let file = match &*self.state.lock() {
            State::Packed(path) => File::open(path)?,
            _ => return Ok(()),
        };
        file.sync_data()?;
        let bytes = file.metadata()?.len();
        let mut state = self.state.lock();
        if let State::Packed(path) = &mut *state {
            fs::rename(&path, self.path())?;
            path.disable_cleanup(true);
            *state = State::Kept(bytes);
            self.use_file(bytes);
            self.open_layer().relocate(self.blob.clone());
            self.home.remote.grown.notify_one();
        }
        Ok(())
    }

    /// Turns its readers to storage, which must have it.
    pub fn drop_file(&self) {
        let mut state = self.state.lock();
        if let State::Kept(bytes) = *state {
            *state = State::Remote;
            self.home.remote.figures.evicted_layers.increment(1);
            let file = self.unlink(bytes);
            drop(state);
            drop(file);
        }
    }

    /// Takes all of it out of the cache. Its space is freed when the result is dropped.
    pub fn remove(&self) -> impl Sized + use<> {
        let state = mem::replace(&mut *self.state.lock(), State::Absent);
        let file = if let State::Kept(bytes) = state { self.unlink(bytes) } else { None };
        (state, file, self.blob.drop_pieces())
    }

    fn use_file(&self, bytes: u64) {
        self.blob.set_file(Some(self.home.descriptors.source(self.path())));
        self.home.remote.kept_bytes.fetch_add(bytes, Relaxed);
        self.home.remote.figures.layer_bytes.increment(bytes as f64);
    }

    fn unlink(&self, bytes: u64) -> Option<File> {
        let file = File::open(self.path()).ok();
        self.blob.set_file(None);
        if let Err(error) = fs::remove_file(self.path()) {
            tracing::warn!(layer = self.id, %error, "cannot remove a cached layer");
        }
        self.home.remote.kept_bytes.fetch_sub(bytes, Relaxed);
        self.home.remote.figures.layer_bytes.decrement(bytes as f64);
        file
    }

    fn path(&self) -> PathBuf {
        self.home.layers.join(&self.id)
    }

    fn open_layer(&self) -> &Layer {
        self.layer.get().expect("a layer is open before it is settled")
    }
}
