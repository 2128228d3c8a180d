//! The disk suite on ublk devices, and what only they do.

#[allow(dead_code, unused_imports, reason = "the FUSE tests use the rest")]
mod common;

use std::{fs, os::unix::fs::FileTypeExt, path::Path};

use common::*;
use coppice_disk::FrontEnd;
use coppice_proto::internal::Stacks;

const FRONT_END: FrontEnd = FrontEnd::Ublk;

fn sysfs(volume: &Volume) -> std::path::PathBuf {
    Path::new("/sys/block").join(volume.disk.file_name().unwrap())
}

#[test]
fn ublk_is_chosen_where_the_kernel_has_it() {
    assert_eq!(FrontEnd::best().to_string(), "ublk");
}

#[test]
fn a_disk_is_a_block_device_with_a_capped_dirty_cache() {
    let node = Node::start();
    let volume = node.attach(&Stacks::default());
    assert!(fs::metadata(&volume.disk).unwrap().file_type().is_block_device());
    let limit = |name| fs::read_to_string(sysfs(&volume).join("bdi").join(name)).unwrap();
    assert_eq!(limit("strict_limit").trim(), "1");
    assert!(limit("max_bytes").trim().parse::<u64>().unwrap() <= 32 << 20);
}

#[test]
fn detach_and_shutdown_remove_devices() {
    let mut node = Node::start();
    // Other tests' devices take over the names, but never the sequence numbers.
    let [first, second] = [(); 2].map(|()| {
        let volume = node.attach(&Stacks::default());
        let path = sysfs(&volume).join("diskseq");
        let number = fs::read(&path).unwrap();
        (volume, move || fs::read(&path).ok().as_ref() != Some(&number))
    });
    node.detach(&first.0);
    eventually("the first device is gone", first.1);
    assert!(!second.1());
    node.stop();
    assert!(second.1());
}
