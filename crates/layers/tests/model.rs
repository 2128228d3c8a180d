//! The engine against the simplest thing that could stand in for it: a flat file per disk.

use std::{fs::File, os::unix::fs::FileExt, path::Path, sync::Arc};

use coppice_layers::{BLOCK_BYTES, Disk, Layer, Stack};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use tempfile::TempPath;

const BLOCK: usize = BLOCK_BYTES as usize;
const BLOCKS: usize = 24;
const SIZE: usize = BLOCKS * BLOCK;

#[derive(Clone, Debug)]
enum Step {
    Write(Span, u8),
    Zero(Span),
    Read(Span),
    Seal,
    Fork,
    /// Packs one layer, whichever stacks are using it.
    Pack(Index),
    /// Seals, and carries on from the layers' files alone.
    Reopen,
    /// Seals, and adds a sparse file in which these blocks have changed.
    Diff(Vec<(usize, u8)>),
    /// Replaces a run of layers by one, under unsealed writes.
    Merge(Index, Index),
}

type Span = std::ops::Range<usize>;

fn span() -> impl Strategy<Value = Span> {
    let unit = prop_oneof![3 => Just(BLOCK), 1 => Just(512), 1 => Just(1)];
    (unit, 0..=SIZE, 0..8 * BLOCK).prop_map(|(unit, start, length)| {
        start / unit * unit..(start + length).min(SIZE) / unit * unit
    })
}

fn step() -> impl Strategy<Value = Step> {
    let seed = || prop_oneof![1 => Just(0), 5 => any::<u8>()];
    prop_oneof![
        8 => (span(), seed()).prop_map(|(span, seed)| Step::Write(span, seed)),
        4 => span().prop_map(Step::Zero),
        3 => span().prop_map(Step::Read),
        2 => Just(Step::Seal),
        1 => Just(Step::Fork),
        2 => any::<Index>().prop_map(Step::Pack),
        1 => Just(Step::Reopen),
        1 => any::<(Index, Index)>().prop_map(|(from, count)| Step::Merge(from, count)),
        1 => vec((0..BLOCKS, seed()), 0..8).prop_map(Step::Diff),
    ]
}

/// Zeros for seed 0. Otherwise no two sectors are alike, so that a misplaced one shows.
fn data(seed: u8, length: usize) -> Vec<u8> {
    let period = Vec::from_iter((0..251u8).map(|byte| byte.wrapping_mul(seed).wrapping_add(seed)));
    let mut data = period.repeat(length / period.len() + 1);
    data.truncate(length);
    data
}

struct Branch {
    disk: Disk,
    model: Vec<u8>,
    /// Positions in `World::layers`.
    layers: Vec<usize>,
}

struct World<'a> {
    directory: &'a Path,
    layers: Vec<(Arc<Layer>, Option<TempPath>)>,
}

impl World<'_> {
    fn disk(&self, layers: impl Iterator<Item = Arc<Layer>>) -> Disk {
        let stack = Stack::default().with(&Vec::from_iter(layers));
        Disk::new(Arc::new(stack), SIZE as u64, self.directory.into())
    }

    fn fork(&self, branch: &Branch) -> Branch {
        let disk = self.disk(self.open(&branch.layers).into_iter());
        Branch { disk, model: branch.model.clone(), layers: branch.layers.clone() }
    }

    fn open(&self, positions: &[usize]) -> Vec<Arc<Layer>> {
        positions.iter().map(|&at| self.layers[at].0.clone()).collect()
    }

    fn add(&mut self, branch: &mut Branch, layer: Arc<Layer>) {
        branch.layers.push(self.layers.len());
        self.layers.push((layer, None));
    }

    fn seal(&mut self, branch: &mut Branch) {
        if let Some((layer, _)) = branch.disk.seal() {
            self.add(branch, layer);
        }
    }

    fn pack(&mut self, at: usize) -> File {
        let (layer, path) = &mut self.layers[at];
        File::open(path.get_or_insert_with(|| layer.pack(self.directory).unwrap())).unwrap()
    }

    /// Returns the new branch, if the step makes one.
    fn apply(&mut self, branch: &mut Branch, step: Step) -> Option<Branch> {
        match step {
            Step::Write(span, seed) => {
                let data = data(seed, span.len());
                branch.disk.write(span.start as u64, &data).unwrap();
                branch.model[span].copy_from_slice(&data);
            }
            Step::Zero(span) => {
                branch.disk.zero(span.start as u64, span.len() as u64).unwrap();
                branch.model[span].fill(0);
            }
            Step::Read(span) => check(branch, span),
            Step::Seal => self.seal(branch),
            Step::Fork => {
                self.seal(branch);
                return Some(self.fork(branch));
            }
            Step::Pack(_) if self.layers.is_empty() => {}
            Step::Pack(which) => drop(self.pack(which.index(self.layers.len()))),
            Step::Reopen => {
                self.seal(branch);
                let files = Vec::from_iter(branch.layers.iter().map(|&at| self.pack(at)));
                branch.disk = self.disk(
                    files.into_iter().map(|file| Arc::new(Layer::open(Arc::new(file)).unwrap())),
                );
            }
            Step::Merge(..) if branch.layers.is_empty() => {}
            Step::Merge(from, count) => {
                let from = from.index(branch.layers.len());
                let run = from..=from + count.index(branch.layers.len() - from);
                let merged = Layer::merged(&self.open(&branch.layers[run.clone()]));
                branch.layers.splice(run, [self.layers.len()]);
                self.layers.push((Arc::new(merged), None));
                branch.disk.rebase(Arc::new(Stack::default().with(&self.open(&branch.layers))));
            }
            Step::Diff(blocks) => {
                self.seal(branch);
                let file = tempfile::tempfile_in(self.directory).unwrap();
                file.set_len(SIZE as u64).unwrap();
                for (block, seed) in blocks {
                    let data = data(seed, BLOCK);
                    file.write_all_at(&data, (block * BLOCK) as u64).unwrap();
                    branch.model[block * BLOCK..][..BLOCK].copy_from_slice(&data);
                }
                self.add(branch, Arc::new(Layer::from_sparse(file).unwrap()));
                *branch = self.fork(branch);
            }
        }
        None
    }
}

fn check(branch: &Branch, span: Span) {
    let mut read = vec![0xee; span.len()];
    branch.disk.read(span.start as u64, &mut read).unwrap();
    assert!(read == branch.model[span.clone()], "{span:?} differs from the model");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_history_of_a_family_of_disks_reads_like_flat_files(
        steps in vec((any::<Index>(), step()), 1..80),
    ) {
        let directory = tempfile::tempdir().unwrap();
        let mut world = World { directory: directory.path(), layers: vec![] };
        let disk = world.disk([].into_iter());
        let mut branches = vec![Branch { disk, model: vec![0; SIZE], layers: vec![] }];
        for (which, step) in steps {
            let branch = which.get_mut(&mut branches);
            let child = world.apply(branch, step);
            check(branch, 0..SIZE);
            branches.extend(child);
        }
        for branch in &branches {
            check(branch, 0..SIZE);
        }
        drop((branches, world));
        prop_assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn a_writable_file_never_outgrows_its_disk(steps in vec((span(), any::<bool>()), 1..200)) {
        let directory = tempfile::tempdir().unwrap();
        let disk = Disk::new(Arc::default(), SIZE as u64, directory.path().into());
        for (span, is_write) in steps {
            if is_write {
                disk.write(span.start as u64, &data(1, span.len())).unwrap();
            } else {
                disk.zero(span.start as u64, span.len() as u64).unwrap();
            }
        }
        for file in directory.path().read_dir().unwrap() {
            prop_assert!(file.unwrap().metadata().unwrap().len() <= (BLOCK + SIZE) as u64);
        }
    }
}
