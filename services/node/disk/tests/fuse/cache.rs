use std::{fs, sync::atomic::Ordering::SeqCst};

use coppice_disk::Server;
use coppice_proto::{Reason, ids, internal::Stacks};
use futures::future::try_join_all;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::{assert_fails, assert_is_snapshot, cold_node, common::*, snapshot};

#[test]
fn a_hundred_attaches_at_once_fetch_each_index_once() {
    let (node, stacks) = cold_node();
    let attaching = try_join_all((0..100).map(|_| node.attaching(request(&stacks))));
    let volumes = node.runtime.block_on(attaching).unwrap();
    // The disk layer has its header and its index in different pieces.
    assert_eq!(node.store.count("read"), 3 + 1);
    assert!(volumes.iter().all(|volume| volume.memory == volumes[0].memory));
    assert_is_snapshot(&volumes[99]);
}

#[test]
fn layers_known_to_be_stored_cost_no_call() {
    let (node, stacks) = cold_node();
    let volume = node.attach(&stacks);
    volume.write(0, b"new");
    let stacks = node.seal(&volume);
    for _ in 0..3 {
        node.upload(&stacks).unwrap();
    }
    assert_eq!((node.store.count("missing"), node.store.count("put")), (1 + 1, 3 + 1));
}

#[test]
fn transfers_fail_while_the_store_is_down_and_work_afterwards() {
    let (node, stored) = cold_node();
    let local = snapshot(&node);
    node.store.down.store(true, SeqCst);
    let request = request(&stored);
    assert_fails(node.try_attach(request.clone()), Reason::Unavailable, "fetching layer");
    assert_fails(node.upload(&local), Reason::Unavailable, "down");
    assert_eq!(node.idle(), layers(&local));

    node.store.down.store(false, SeqCst);
    assert_is_snapshot(&node.try_attach(request).unwrap());
    node.upload(&local).unwrap();
    assert_eq!(node.store.layers.lock().len(), 6);
}

#[test]
fn a_lost_or_damaged_layer_is_reported_by_name() {
    let (node, stacks) = cold_node();
    let id = &stacks.disk[0];
    node.store.layers.lock().get_mut(id).unwrap().truncate(10_000);
    assert_fails(node.try_attach(request(&stacks)), Reason::DataLost, id);
    node.store.layers.lock().remove(id);
    assert_fails(node.try_attach(request(&stacks)), Reason::DataLost, id);
    assert_fails(node.upload(&stacks), Reason::DataLost, id);
    assert!(!node.idle().contains(id));
}

#[test]
fn sealed_layers_survive_a_restart_and_nothing_else_does() {
    let mut node = Node::start();
    let stacks = snapshot(&node);
    node.attach(&stacks).write(599_999, b"unsealed");
    node.stop();
    assert!(node.list("files").is_empty() && !node.path("socket").exists());
    fs::write(node.path("cache/writable").join(ids::layer()), "half written").unwrap();

    node.restart();
    assert!(node.list("cache/writable").is_empty());
    assert_eq!(node.idle(), layers(&stacks));
    node.upload(&stacks).unwrap();
    assert_is_snapshot(&node.attach(&stacks));
    assert_eq!((node.store.count("read"), node.store.count("put")), (0, 3));
}

#[test]
fn a_damaged_cached_layer_is_fetched_again() {
    let mut node = Node::start();
    let stacks = snapshot(&node);
    node.upload(&stacks).unwrap();
    node.stop();
    nix::unistd::truncate(&node.path("cache/layers").join(&stacks.disk[0]), 100_000).unwrap();
    node.restart();
    assert_is_snapshot(&node.attach(&stacks));
    assert_eq!(node.list("cache/layers").len(), 2);
}

#[test]
fn a_volume_pins_all_it_attached_or_sealed_and_eviction_frees_the_rest() {
    let node = Node::start();
    let old = snapshot(&node);
    let volume = node.attach(&old);
    let new = node.capture(&volume, &[], b"newer").unwrap().stacks.unwrap();
    let all = sorted(old.layers().cloned().chain([new.devices]));
    node.evict(all.clone());
    assert!(node.idle().is_empty());
    eventually("all layers are cached", || node.list("cache/layers") == all);
    assert_is_snapshot(&volume);

    node.detach(&volume);
    assert_eq!(node.idle(), all);
    node.evict(all);
    assert!(node.idle().is_empty() && node.list("cache/layers").is_empty());
    assert!(node.list("files").is_empty() && !volume.memory.unwrap().exists());
    let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let mut open = links.filter_map(|link| fs::read_link(link.path()).ok());
    assert_eq!(open.find(|path| path.starts_with(node.path("cache/layers"))), None);
}

#[test]
fn layers_evicted_straight_after_their_seal_leave_no_file() {
    let mut node = Node::start();
    for _ in 0..30 {
        node.evict(layers(&snapshot(&node)));
    }
    node.stop();
    assert!(node.list("cache/layers").is_empty() && node.list("cache/writable").is_empty());
}

#[test]
fn attaches_that_race_with_eviction_read_the_right_data() {
    let (node, stacks) = cold_node();
    std::thread::scope(|scope| {
        let attaching = scope.spawn(|| {
            for _ in 0..30 {
                let volume = node.attach(&stacks);
                assert_is_snapshot(&volume);
                node.detach(&volume);
            }
        });
        while !attaching.is_finished() {
            node.evict(layers(&stacks));
        }
    });
}

#[test]
fn a_full_cache_holds_up_writes_and_fails_uploads_but_loses_nothing() {
    let mut node = Node::start();
    node.stop();
    let (tmpfs, cache) = (Some("tmpfs"), node.path("cache"));
    mount(tmpfs, &cache, tmpfs, MsFlags::empty(), Some("size=2m")).unwrap();
    node.restart();
    let volume = node.attach(&Stacks::default());
    volume.write(0, &vec![7; 600_000]);
    fs::write(cache.join("ballast"), vec![1; 2 << 20]).unwrap_err();

    let writer = node.attach(&Stacks::default());
    let file = writer.open();
    let write = std::thread::spawn(move || std::os::unix::fs::FileExt::write_at(&file, b"late", 0));
    let diff = node.diff("tmpfs", &[(3, 9)]);
    let stacks = node.capture(&volume, &[&diff], b"devices").unwrap().stacks.unwrap();
    assert_is_snapshot(&node.attach(&stacks));
    assert_fails(node.upload(&stacks), Reason::Unavailable, "disk is full");
    assert!(!write.is_finished());

    fs::remove_file(cache.join("ballast")).unwrap();
    write.join().unwrap().unwrap();
    assert_eq!(writer.read(0, 4), b"late");
    node.upload(&stacks).unwrap();
    assert_is_snapshot(&Node::with_store(node.store.clone()).attach(&stacks));
    node.stop();
    assert_eq!(node.list("cache/layers"), layers(&stacks));
    umount2(&cache, MntFlags::MNT_DETACH).unwrap();
}

#[test]
fn a_second_server_cannot_take_over_the_cache() {
    let node = Node::start();
    let volume = node.attach(&Stacks::default());
    volume.write(0, b"mine");
    let error = node.runtime.block_on(Server::start(node.config())).err().unwrap();
    assert!(error.to_string().contains("another disk server"), "{error}");
    assert_eq!(node.attach(&node.seal(&volume)).read(0, 4), b"mine");
}
