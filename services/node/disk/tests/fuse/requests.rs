use std::{fs, os::unix::fs::symlink};

use coppice_proto::{
    Reason,
    internal::{AttachVolumeRequest, Stacks},
};
use nix::{sys::stat::Mode, unistd};

use crate::{assert_fails, common::*, snapshot};

#[test]
fn impossible_sizes_are_refused() {
    let node = Node::start();
    let stacks = snapshot(&node);
    for (disk_bytes, memory_bytes, naming) in [
        (0, MEMORY_BYTES, "disk"),
        (DISK_BYTES + 1, MEMORY_BYTES, "disk"),
        (1 << 60, MEMORY_BYTES, "disk"),
        (DISK_BYTES / 2, MEMORY_BYTES, "disk"),
        (DISK_BYTES, MEMORY_BYTES / 2, "memory"),
    ] {
        let request = AttachVolumeRequest { disk_bytes, memory_bytes, ..request(&stacks) };
        assert_fails(node.try_attach(request), Reason::ImpossibleSize, naming);
    }
    assert_eq!(node.idle(), layers(&stacks));
}

#[test]
fn a_layer_id_cannot_be_a_path() {
    let node = Node::start();
    let stacks = Stacks { devices: "../socket".into(), ..Stacks::default() };
    assert_fails(node.try_attach(request(&stacks)), Reason::InvalidArgument, "not a layer id");
    assert_fails(node.upload(&stacks), Reason::InvalidArgument, "not a layer id");
}

#[test]
fn a_volume_attaches_once_and_detaches_any_number_of_times() {
    let node = Node::start();
    let request = request(&Stacks::default());
    let volume = node.try_attach(request.clone()).unwrap();
    assert_fails(node.try_attach(request), Reason::InvalidArgument, "already attached");
    volume.write(0, b"still here");
    node.detach(&volume);
    node.detach(&volume);
    assert!(!volume.disk.exists());
    assert_fails(node.capture(&volume, &[], b""), Reason::InvalidArgument, "not attached");
}

#[test]
fn a_seal_that_fails_changes_nothing() {
    let node = Node::start();
    let volume = node.attach(&Stacks::default());
    volume.write(0, b"unsealed");
    let good = node.diff("tmpfs", &[(0, 1)]);
    let bad = ["missing", "link", "pipe", "ragged"].map(|name| node.path(name));
    symlink(&good, &bad[1]).unwrap();
    unistd::mkfifo(&bad[2], Mode::S_IRWXU).unwrap();
    fs::write(&bad[3], "part of a page").unwrap();
    let large = node.diff("tmpfs", &[(MEMORY_BYTES / PAGE, 1)]);
    for bad in bad.iter().chain([&large]) {
        let outcome = node.capture(&volume, &[&good, bad], b"state");
        assert_fails(outcome, Reason::InvalidArgument, bad.to_str().unwrap());
    }
    let outcome = node.capture(&volume, &[&good], &vec![1; (3 << 20) + 1]);
    assert_fails(outcome, Reason::ImpossibleSize, "device state");

    let sealed = node.capture(&volume, &[&good], b"state").unwrap();
    assert_eq!((sealed.added_disk_bytes, sealed.added_memory_bytes), (PAGE, PAGE));
    assert_eq!(layers(&sealed.stacks.unwrap()).len(), 3);
}
