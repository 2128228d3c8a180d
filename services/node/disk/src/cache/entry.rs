//! One layer's file, and the steps that take it into `layers/`. All of them block.

use std::{
    fs::{self, File},
    io, mem,
    path::{Path, PathBuf},
    sync::Arc,
};

use coppice_layers::{Error, Layer};
use parking_lot::Mutex;
use tempfile::TempPath;
use tokio::sync::OnceCell;

use super::descriptors::Descriptors;

pub struct Entry {
    pub id: String,
    pub layer: OnceCell<Arc<Layer>>,
    /// Set once layer storage is known to have it.
    pub stored: OnceCell<()>,
    /// Its place in `layers/`.
    path: PathBuf,
    state: Mutex<State>,
    packing: Mutex<()>,
}

pub enum State {
    /// Not fetched yet, or evicted.
    Absent,
    /// Sealed here, and still served from where its data happened to be.
    Unpacked,
    /// A whole file, but not synced.
    Packed(TempPath),
    Kept,
}

impl Entry {
    pub fn new(id: &str, layers: &Path, state: State, layer: Option<Arc<Layer>>) -> Arc<Self> {
        Arc::new(Self {
            id: id.into(),
            layer: OnceCell::new_with(layer),
            stored: OnceCell::new(),
            path: layers.join(id),
            state: Mutex::new(state),
            packing: Mutex::new(()),
        })
    }

    pub fn is_absent(&self) -> bool {
        matches!(*self.state.lock(), State::Absent)
    }

    /// Opens the file that an earlier server left.
    pub fn open(&self, descriptors: &Arc<Descriptors>) -> Result<Layer, Error> {
        Layer::open(descriptors.source(self.path.clone()))
    }

    pub fn fetched(&self, file: TempPath) {
        *self.state.lock() = State::Packed(file);
        let _ = self.stored.set(());
    }

    pub fn pack(&self, scratch: &Path) -> io::Result<()> {
        let _alone = self.packing.lock();
        if !matches!(*self.state.lock(), State::Unpacked) {
            return Ok(());
        }
        let file = self.open_layer().pack(scratch)?;
        if let state @ State::Unpacked = &mut *self.state.lock() {
            *state = State::Packed(file);
        }
        Ok(())
    }

    /// Syncs the file, moves it into `layers/`, and gives up its descriptor.
    pub fn keep(&self, descriptors: &Arc<Descriptors>) -> io::Result<()> {
        let file = match &*self.state.lock() {
            State::Packed(path) => File::open(path)?,
            _ => return Ok(()),
        };
        file.sync_data()?;
        let mut state = self.state.lock();
        if let State::Packed(path) = &mut *state {
            fs::rename(&path, &self.path)?;
            path.disable_cleanup(true);
            *state = State::Kept;
            self.open_layer().relocate(descriptors.source(self.path.clone()));
        }
        Ok(())
    }

    /// Takes the file out of `layers/`. Its space is freed when the result is dropped.
    pub fn remove(&self) -> (State, Option<File>) {
        let state = mem::replace(&mut *self.state.lock(), State::Absent);
        let State::Kept = state else { return (state, None) };
        let file = File::open(&self.path).ok();
        if let Err(error) = fs::remove_file(&self.path) {
            tracing::warn!(layer = self.id, %error, "cannot remove a cached layer");
        }
        (state, file)
    }

    fn open_layer(&self) -> &Layer {
        self.layer.get().expect("a layer is open before it is settled")
    }
}
