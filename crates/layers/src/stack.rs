use std::{io, ops::Range, sync::Arc};

use crate::{
    Layer, Source,
    extent::{self, Advance, Extent, Place},
};

/// Layers read as one. What none of them holds reads as zeros.
///
/// The merged index names only the layer that wins each range, and that layer's own index finds
/// the bytes. So a read takes two searches at any depth, and packing a layer disturbs no stack.
#[derive(Default)]
pub struct Stack {
    layers: Vec<Arc<Layer>>,
    index: Vec<Run>,
}

type Run = Extent<Depth>;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Depth(usize);

impl Advance for Depth {
    fn advance(self, _: u64) -> Self {
        self
    }
}

impl Stack {
    /// This stack with `layers` on top, lowest first.
    #[must_use]
    pub fn with(&self, layers: &[Arc<Layer>]) -> Self {
        let index = overlay(&self.index, &merge(layers, self.layers.len()));
        Self { layers: [&self.layers, layers].concat(), index }
    }

    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    /// The size of its largest layer.
    pub fn size(&self) -> u64 {
        self.layers.iter().map(|layer| layer.size()).max().unwrap_or(0)
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let runs = extent::within(&self.index, extent::span(offset, buffer));
        extent::scatter(runs, offset, buffer, |offset, run, piece| match run {
            Some(run) => self.layers[run.place.0].read(offset, piece),
            None => {
                piece.fill(0);
                Ok(())
            }
        })
    }

    /// The index of a layer that has this stack as its source.
    pub(crate) fn extents(&self) -> Vec<Extent> {
        let mut extents = Vec::new();
        for run in &self.index {
            for found in extent::within(&self.layers[run.place.0].index(), run.start..run.end) {
                let place =
                    if found.place == Place::Zeros { Place::Zeros } else { Place::At(found.start) };
                extent::append(&mut extents, Extent { place, ..found });
            }
        }
        extents
    }

    /// The parts of `range` that some layer holds.
    pub(crate) fn held(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        extent::within(&self.index, range).map(|run| run.start..run.end)
    }
}

impl Source for Stack {
    fn size(&self) -> io::Result<u64> {
        Ok(self.size())
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read(offset, buffer)
    }
}

/// Merges by halves, so that a deep stack does not take quadratic time.
fn merge(layers: &[Arc<Layer>], depth: usize) -> Vec<Run> {
    if layers.len() > 1 {
        let (lower, upper) = layers.split_at(layers.len() / 2);
        return overlay(&merge(lower, depth), &merge(upper, depth + lower.len()));
    }
    let mut runs = Vec::new();
    for layer in layers {
        for &Extent { start, end, .. } in layer.index().iter() {
            extent::append(&mut runs, Run { start, end, place: Depth(depth) });
        }
    }
    runs
}

fn overlay(lower: &[Run], upper: &[Run]) -> Vec<Run> {
    let mut merged = Vec::with_capacity(lower.len() + upper.len());
    let mut covered = 0;
    for &run in upper {
        if covered < run.start {
            merged.extend(extent::within(lower, covered..run.start));
        }
        merged.push(run);
        covered = run.end;
    }
    merged.extend(extent::within(lower, covered..u64::MAX));
    merged
}
