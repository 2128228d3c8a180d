//! The disk server through a real FUSE mount.

mod access;
mod cache;
#[path = "../common/mod.rs"]
mod common;
mod faults;
mod memory;
mod merging;
mod remote;
mod requests;

use common::Node;
use coppice_proto::{Reason, internal::Stacks};

const FRONT_END: coppice_disk::FrontEnd = coppice_disk::FrontEnd::Fuse;

/// A detached volume's stacks, with one layer of each kind.
fn snapshot(node: &Node) -> Stacks {
    let volume = node.attach(&Stacks::default());
    volume.write(0, &vec![7; 600_000]);
    let diff = node.diff("tmpfs", &[(3, 9)]);
    let stacks = node.capture(&volume, &[&diff], b"devices").unwrap().stacks.unwrap();
    node.detach(&volume);
    stacks
}

/// A node with an empty cache, and a snapshot that is only in its store.
fn cold_node() -> (Node, Stacks) {
    let origin = Node::start();
    let stacks = snapshot(&origin);
    origin.upload(&stacks).unwrap();
    (Node::with_store(origin.store.clone()), stacks)
}

#[track_caller]
fn assert_is_snapshot(volume: &common::Volume) {
    assert_eq!(volume.read(599_999, 2), [7, 0]);
    let memory = std::fs::read(volume.memory.as_ref().unwrap()).unwrap();
    assert_eq!(memory[3 * common::PAGE as usize - 1..][..2], [0, 9]);
    assert_eq!(volume.device_state, b"devices");
}

#[track_caller]
fn assert_fails<T>(outcome: tonic::Result<T>, reason: Reason, naming: &str) {
    let Err(status) = outcome else { panic!("it succeeded") };
    assert_eq!(Reason::of(&status), Some(reason), "{status}");
    assert!(status.message().contains(naming), "{status}");
}
