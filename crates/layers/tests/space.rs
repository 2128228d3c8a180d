//! What sealing and packing cost, and the sizes at the edges.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
    sync::Arc,
};

use coppice_layers::{Disk, Layer, Stack};
use tempfile::{TempDir, TempPath};

const MIB: u64 = 1 << 20;

fn blank(size: u64) -> (Disk, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    (Disk::new(Arc::default(), size, directory.path().into()), directory)
}

fn reopen(path: &TempPath) -> Arc<Layer> {
    Arc::new(Layer::open(Arc::new(File::open(path).unwrap())).unwrap())
}

#[test]
fn a_sealed_layer_is_the_very_file_that_took_the_writes() {
    let (disk, directory) = blank(64 * MIB);
    // Longer than one index entry can be.
    let data = Vec::from_iter(1..=251).repeat(40_000);
    disk.write(MIB, &data).unwrap();
    let written = directory.path().read_dir().unwrap().next().unwrap().unwrap().metadata().unwrap();

    let packed = disk.seal().unwrap().0.pack(directory.path()).unwrap();
    assert_eq!(fs::metadata(&packed).unwrap().ino(), written.ino());
    let mut read = vec![0; data.len()];
    reopen(&packed).read(MIB, &mut read).unwrap();
    assert!(read == data);
}

#[test]
fn discarded_blocks_and_pages_of_zeros_take_no_space_once_packed() {
    let (disk, directory) = blank(64 * MIB);
    disk.write(0, &vec![1; MIB as usize]).unwrap();
    disk.zero(4096, MIB).unwrap();
    let diff = tempfile::tempfile().unwrap();
    diff.write_all_at(&[vec![0; MIB as usize], vec![1; 4096]].concat(), 0).unwrap();

    for layer in [disk.seal().unwrap().0, Arc::new(Layer::from_sparse(diff).unwrap())] {
        let packed = layer.pack(directory.path()).unwrap();
        assert_eq!(layer.data_bytes(), 4096);
        assert!(fs::metadata(packed).unwrap().len() < 4 * 4096);
    }
}

#[test]
fn discarding_what_no_layer_holds_changes_nothing() {
    let (disk, _directory) = blank(16 << 40);
    disk.write(8 << 40, &[1; 4096]).unwrap();
    disk.zero(0, disk.size()).unwrap();
    assert!(disk.seal().is_none());
}

#[test]
fn nothing_reaches_past_the_end_of_a_disk() {
    let (disk, _directory) = blank(MIB);
    for offset in [MIB - 1, MIB, u64::MAX] {
        assert!(disk.write(offset, &[1; 2]).is_err());
        assert!(disk.read(offset, &mut [0; 2]).is_err());
        assert!(disk.zero(offset, 2).is_err());
    }
    assert!(disk.seal().is_none());
}

#[test]
fn a_stack_can_be_deeper_than_overlaybds_255_layers() {
    let (disk, directory) = blank(4 * MIB);
    let layers = Vec::from_iter((0..500u64).map(|depth| {
        disk.write(depth * 4096, &depth.to_le_bytes().repeat(1024)).unwrap();
        reopen(&disk.seal().unwrap().0.pack(directory.path()).unwrap())
    }));
    let stack = Stack::default().with(&layers[..123]).with(&layers[123..]);
    for depth in 0..500 {
        let mut number = [0; 8];
        stack.read(depth * 4096, &mut number).unwrap();
        assert_eq!(u64::from_le_bytes(number), depth);
    }
}
