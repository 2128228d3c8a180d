//! Storage that misbehaves, and a cache that rots.

use std::{fs::File, os::unix::fs::FileExt};

use coppice_proto::Reason;
use tonic::Status;

use crate::{assert_fails, assert_is_snapshot, cold_node, common::*, snapshot};

fn cached_file(node: &Node, id: &str) -> File {
    let path = node.path("cache/layers").join(id);
    eventually("it is cached", || path.exists());
    File::options().write(true).open(path).unwrap()
}

#[test]
fn a_read_outlasts_errors_short_replies_and_damage_on_the_way() {
    let (node, stacks) = cold_node();
    let volume = node.attach(&stacks);
    *node.store.faults.lock() = vec![
        Fault::FlipABit,
        Fault::EndAfter(2),
        Fault::EndAfter(0),
        Fault::Error(Reason::Internal.error("a bug")),
        Fault::Error(Reason::Forbidden.error("an expired certificate")),
        Fault::Error(Status::not_found("a proxy's")),
    ];
    assert_eq!(volume.read(300_000, 1), [7]);
    assert!(node.store.faults.lock().is_empty());
}

#[test]
fn a_layer_that_rots_before_its_upload_is_neither_read_nor_stored() {
    let node = Node::start();
    let stacks = snapshot(&node);
    let id = &stacks.disk[0];
    cached_file(&node, id).write_all_at(&[6], PAGE).unwrap();
    let error = node.attach(&stacks).open().read_at(&mut [0], 0).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EIO));
    assert_fails(node.upload(&stacks), Reason::DataLost, id);
    assert!(!node.store.layers.lock().contains_key(id));
}

#[test]
fn a_file_that_is_cut_short_in_use_is_read_from_storage() {
    let node = Node::start();
    let stacks = snapshot(&node);
    node.upload(&stacks).unwrap();
    cached_file(&node, &stacks.disk[0]).set_len(100_000).unwrap();
    assert_is_snapshot(&node.attach(&stacks));
}

#[test]
fn a_fetched_piece_that_rots_is_fetched_again() {
    let (node, stacks) = cold_node();
    let volume = node.attach(&stacks);
    assert_eq!(volume.read(300_000, 1), [7]);
    let pieces = File::options().write(true).open(node.path("cache/pieces")).unwrap();
    pieces.write_all_at(&vec![6; pieces.metadata().unwrap().len() as usize], 0).unwrap();
    assert_eq!(volume.read(300_000, 1), [7]);
}
