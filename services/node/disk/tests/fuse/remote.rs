//! Layers that are only in storage, and a cache that is too small.

use std::{
    fs,
    os::unix::fs::{FileExt, MetadataExt},
    process::{Command, Stdio},
    sync::atomic::Ordering::SeqCst,
};

use coppice_proto::{
    Reason,
    internal::{LayerIds, Stacks},
};

use crate::{assert_fails, assert_is_snapshot, cold_node, common::*, snapshot};

const MIB: u64 = 1 << 20;

/// Each page holds its own number and `seed`.
fn pattern(seed: u64, bytes: u64) -> Vec<u8> {
    Vec::from_iter((0..bytes / PAGE).map(|page| (seed << 32 | page).to_le_bytes().repeat(512)))
        .concat()
}

fn written(node: &Node, seed: u64, bytes: u64) -> (Volume, Stacks) {
    let volume = node.attach(&Stacks::default());
    volume.write(0, &pattern(seed, bytes));
    let stacks = node.seal(&volume);
    (volume, stacks)
}

fn cached_bytes(node: &Node) -> u64 {
    let layers =
        fs::read_dir(node.path("cache/layers")).unwrap().map(|entry| entry.unwrap().path());
    let files =
        layers.chain([node.path("cache/pieces")]).filter_map(|path| fs::metadata(path).ok());
    files.map(|metadata| metadata.blocks() * 512).sum()
}

#[test]
fn only_what_is_read_is_fetched_and_only_once() {
    let origin = Node::start();
    let (_, stacks) = written(&origin, 1, DISK_BYTES);
    origin.upload(&stacks).unwrap();
    let node = Node::with_store(origin.store.clone());
    let volumes = [(); 8].map(|()| node.attach(&stacks));
    std::thread::scope(|scope| {
        for volume in &volumes {
            scope.spawn(|| assert_eq!(volume.read(9 * MIB, 4), 2304u32.to_le_bytes()));
        }
    });
    // The header, the index with the checksums, and the data.
    assert_eq!(node.store.count("read"), 3);
    assert!(cached_bytes(&node) < MIB);

    volumes.iter().for_each(|volume| node.detach(volume));
    node.evict(layers(&stacks));
    assert!(cached_bytes(&node) <= PAGE);
}

#[test]
fn a_hard_linked_copy_of_the_cache_is_left_alone() {
    let (mut node, stacks) = cold_node();
    node.stop();
    fs::hard_link(node.path("cache/pieces"), node.path("copy")).unwrap();
    node.restart();
    assert_is_snapshot(&node.attach(&stacks));
    assert_eq!(fs::metadata(node.path("copy")).unwrap().len(), 0);
}

#[test]
fn a_damaged_block_is_an_error_until_storage_has_it_right() {
    let (node, stacks) = cold_node();
    let flip = || node.store.layers.lock().get_mut(&stacks.disk[0]).unwrap()[300_000] ^= 1;
    flip();
    let volume = node.attach(&stacks);
    let error = volume.open().read_at(&mut [0], 300_000 - PAGE).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EIO));
    assert_eq!(volume.read(300_000, 1), [7]);
    flip();
    assert_eq!(volume.read(300_000 - PAGE, 1), [7]);
}

#[test]
fn a_block_that_rots_in_the_cache_is_read_from_storage() {
    let node = Node::start();
    let stacks = snapshot(&node);
    node.upload(&stacks).unwrap();
    eventually("it is cached", || node.list("cache/layers") == layers(&stacks));
    let file =
        fs::File::options().write(true).open(node.path("cache/layers").join(&stacks.disk[0]));
    file.unwrap().write_all_at(b"rot", PAGE).unwrap();
    assert_eq!(node.attach(&stacks).read(0, 3), [7; 3]);
}

#[test]
fn an_outage_holds_up_only_the_reads_that_need_storage() {
    let (node, stacks) = cold_node();
    let (cold, local) = (node.attach(&stacks), node.attach(&snapshot(&node)));
    node.store.down.store(true, SeqCst);
    let before = node.store.count("read");
    std::thread::scope(|scope| {
        let readers = [(); 40].map(|()| scope.spawn(|| cold.read(300_000, 1)));
        eventually("they have tried for a while", || node.store.count("read") > before + 100);
        assert_is_snapshot(&local);
        cold.write(MIB, &[1; PAGE as usize]);
        assert_eq!(node.seal(&cold).disk.len(), 2);
        assert!(readers.iter().all(|reader| !reader.is_finished()));
        node.store.down.store(false, SeqCst);
        assert!(readers.into_iter().all(|reader| reader.join().unwrap() == [7]));
    });
}

#[test]
fn a_process_that_waits_for_storage_can_be_killed() {
    let (node, stacks) = cold_node();
    let volume = node.attach(&stacks);
    node.store.down.store(true, SeqCst);
    let before = node.store.count("read");
    let mut reader = Command::new("cat").arg(&volume.disk).stdout(Stdio::null()).spawn().unwrap();
    eventually("it waits", || node.store.count("read") > before);
    reader.kill().unwrap();
    assert!(!reader.wait().unwrap().success());
}

#[test]
fn the_limit_holds_while_volumes_use_ten_times_as_much() {
    let mut node = Node::start();
    node.cache_bytes = 4 * MIB;
    node.restart();
    let (local, unstored) = written(&node, 99, MIB);
    let volumes = Vec::from_iter((0..10).map(|seed| {
        let (volume, stacks) = written(&node, seed, 4 * MIB);
        node.upload(&stacks).unwrap();
        volume
    }));
    eventually("only the unstored layer is left", || {
        node.list("cache/writable").is_empty() && node.list("cache/layers") == unstored.disk
    });
    for (seed, volume) in (0..).zip(&volumes) {
        assert!(volume.read(0, 4 * MIB as usize) == pattern(seed, 4 * MIB));
        assert!(cached_bytes(&node) <= 4 * MIB);
    }
    assert!(local.read(0, MIB as usize) == pattern(99, MIB));
}

#[test]
fn a_smaller_limit_drops_only_the_stored_files_of_an_earlier_server() {
    let mut node = Node::start();
    let [(_, stored), (_, unstored)] = [1, 2].map(|seed| written(&node, seed, 2 * MIB));
    node.upload(&stored).unwrap();
    node.cache_bytes = MIB;
    node.restart();
    eventually("the stored one is gone", || node.list("cache/layers") == unstored.disk);
    for (seed, stacks) in [(1, stored), (2, unstored)] {
        assert!(node.attach(&stacks).read(0, 2 * MIB as usize) == pattern(seed, 2 * MIB));
    }
}

#[test]
fn what_the_parents_restore_read_is_fetched_before_the_child_asks() {
    let origin = Node::start();
    let builder = origin.attach(&Stacks::default());
    let diff = origin.diff("tmpfs", &Vec::from_iter((0..2048).map(|page| (page, 5))));
    let base = origin.capture(&builder, &[&diff], b"base").unwrap().stacks.unwrap();
    let touch = |volume: &Volume| {
        let (file, mut byte) = (fs::File::open(volume.memory.as_ref().unwrap()).unwrap(), [0]);
        file.read_exact_at(&mut byte, 5 * MIB).unwrap();
        assert_eq!(byte, [5]);
    };
    let parent = origin.attach(&base);
    touch(&parent);
    let stacks = origin.capture(&parent, &[], b"parent").unwrap().stacks.unwrap();
    origin.upload(&stacks).unwrap();

    let node = Node::with_store(origin.store.clone());
    let child = node.attach(&stacks);
    assert_eq!(child.device_state, b"parent");
    // The device layer, both ends of the memory layer, and that one piece.
    eventually("it is fetched", || node.store.count("read") == 4);
    touch(&child);
    assert_eq!(node.store.count("read"), 4);
}

#[test]
fn measuring_gives_the_disks_size_or_says_why_not() {
    let (node, stacks) = cold_node();
    let measure = |ids| node.runtime.block_on(node.client().measure(LayerIds { ids }));
    node.store.down.store(true, SeqCst);
    assert_fails(measure(stacks.disk.clone()), Reason::Unavailable, "down");
    node.store.down.store(false, SeqCst);
    assert_eq!(measure(stacks.disk).unwrap().into_inner().bytes, DISK_BYTES);
    for garbage in [vec![], vec![1; 10_000]] {
        node.store.layers.lock().insert(stacks.devices.clone(), garbage);
        assert_fails(measure(vec![stacks.devices.clone()]), Reason::ImageInvalid, &stacks.devices);
    }
}
