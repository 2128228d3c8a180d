//! Keeps stacks shallow: a run of layers is merged in the background, and a later seal puts the
//! result in its place.
//!
//! Reads cost the same at any depth, but records, cold attaches and uploads do not. The run with
//! the least data is chosen, so large layers, which are the ones that others share, stay as they are.

use std::{
    collections::HashMap,
    io,
    ops::Range,
    sync::{Arc, Weak},
};

use coppice_layers::Layer;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    blocking,
    cache::{Cache, Pin},
};

const MAX_DEPTH: usize = 64;
const RUN: usize = 32;

/// One of a volume's stacks.
pub struct Chain {
    pub ids: Vec<String>,
    pub layers: Vec<Arc<Layer>>,
    /// How many of the lowest layers make up a mapped memory file. No merge crosses that line.
    pub mapped: usize,
    merge: Option<(Range<usize>, Arc<Merge>)>,
}

impl Chain {
    pub fn new(ids: Vec<String>, layers: &[Arc<Layer>], mapped: usize) -> Self {
        Self { ids, layers: layers.into(), mapped, merge: None }
    }

    pub fn push(&mut self, pin: &Pin, layer: Arc<Layer>) {
        self.ids.push(pin.id().into());
        self.layers.push(layer);
    }

    /// Starts a merge if the stack is too deep.
    pub fn plan(&mut self, merges: &Arc<Merges>, cache: &Arc<Cache>) {
        if self.ids.len() <= MAX_DEPTH || self.merge.is_some() {
            return;
        }
        let runs = (0..=self.ids.len() - RUN).map(|start| start..start + RUN);
        let runs = runs.filter(|run| run.end <= self.mapped || self.mapped <= run.start);
        let sizes = Vec::from_iter(self.layers.iter().map(|layer| layer.data_bytes()));
        let run = runs.min_by_key(|run| sizes[run.clone()].iter().sum::<u64>());
        self.merge = run.map(|run| {
            let merge = merges.join(&self.ids[run.clone()], &self.layers[run.clone()], cache);
            (run, merge)
        });
    }

    /// Puts a finished merge in place.
    pub fn adopt(&mut self) -> Option<Pin> {
        let (run, merge) = self.merge.take_if(|(_, merge)| merge.0.lock().is_some())?;
        let (pin, layer) = merge.0.lock().as_mut()?.take()?;
        if run.end <= self.mapped {
            self.mapped -= run.len() - 1;
        }
        self.ids.splice(run.clone(), [pin.id().into()]);
        self.layers.splice(run, [layer]);
        Some(pin)
    }
}

type Merged = (Pin, Arc<Layer>);

/// Set when the work ends, and emptied by the first volume to take it. Only one may: once a record
/// has named a layer, storage may collect it before another does.
#[derive(Default)]
struct Merge(Mutex<Option<Option<Merged>>>);

/// Forks of one deep stack share one merge.
pub struct Merges {
    running: Mutex<HashMap<Vec<String>, Weak<Merge>>>,
    turn: Semaphore,
}

impl Default for Merges {
    fn default() -> Self {
        Self { running: Mutex::default(), turn: Semaphore::new(1) }
    }
}

impl Merges {
    fn join(
        self: &Arc<Self>,
        ids: &[String],
        layers: &[Arc<Layer>],
        cache: &Arc<Cache>,
    ) -> Arc<Merge> {
        let mut running = self.running.lock();
        running.retain(|_, merge| merge.strong_count() > 0);
        let known = running.get(ids).and_then(Weak::upgrade);
        if let Some(merge) = known.filter(|merge| !matches!(*merge.0.lock(), Some(None))) {
            return merge;
        }
        let merge = Arc::new(Merge::default());
        let wanted = Arc::downgrade(&merge);
        running.insert(ids.into(), wanted.clone());

        let (merges, layers, cache) = (self.clone(), layers.to_vec(), cache.clone());
        tokio::spawn(async move {
            let _turn = merges.turn.acquire().await;
            let Some(merge) = wanted.upgrade() else { return };
            let merged = blocking(move || write(&layers, &cache)).await;
            let merged = merged.inspect_err(|error| tracing::warn!(%error, "cannot merge layers"));
            *merge.0.lock() = Some(merged.ok());
        });
        merge
    }
}

fn write(layers: &[Arc<Layer>], cache: &Arc<Cache>) -> io::Result<Merged> {
    let mut room = cache.reserve(1).map_err(io::Error::other)?;
    let layer = Arc::new(Layer::merged(layers));
    let file = layer.pack(cache.scratch())?;
    Ok((room.add_packed(layer.clone(), file), layer))
}
