//! What holds for disks through either front end.

use std::{
    io::{Seek, SeekFrom},
    process::Command,
    sync::atomic::Ordering::SeqCst,
};

use nix::fcntl::{FallocateFlags, fallocate};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

fn discard(volume: &Volume, offset: u64, length: u64) {
    let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    fallocate(volume.open(), mode, offset as i64, length as i64).unwrap();
}

#[test]
fn a_blank_disk_has_its_size_reads_as_zeros_and_cannot_grow() {
    let node = Node::start();
    let volume = node.attach(&Stacks::default());
    assert_eq!(volume.open().seek(SeekFrom::End(0)).unwrap(), DISK_BYTES);
    assert_eq!(volume.read(DISK_BYTES - 10_000, 10_000), [0; 10_000]);
    assert_eq!(volume.open().read_at(&mut [0; 512], DISK_BYTES).unwrap(), 0);
    let error = volume.open().write_all_at(&[1; 512], DISK_BYTES).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::ENOSPC));
    assert_eq!(node.seal(&volume), Stacks::default());
}

#[test]
fn forks_share_what_was_sealed_and_nothing_after() {
    let node = Node::start();
    let parent = node.attach(&Stacks::default());
    parent.write(4090, b"sealed..");
    let sealed = node.capture(&parent, &[], b"").unwrap();
    assert_eq!(sealed.added_disk_bytes, 2 * PAGE);
    parent.write(4096, b"P!");
    let children = [(); 2].map(|()| node.attach(sealed.stacks.as_ref().unwrap()));
    children[0].write(4096, b"C!");

    assert_eq!(parent.read(4090, 8), b"sealedP!");
    assert_eq!(children[0].read(4090, 8), b"sealedC!");
    assert_eq!(children[1].read(4090, 8), b"sealed..");
    assert_eq!(node.seal(&children[1]), sealed.stacks.unwrap());
}

#[test]
fn a_new_volume_sees_nothing_of_a_detached_one() {
    let node = Node::start();
    let first = node.attach(&Stacks::default());
    first.write(0, &[1; 512]);
    let base = node.seal(&first);
    for _ in 0..4 {
        let volume = node.attach(&base);
        assert_eq!(volume.read(0, 1024), [[1; 512], [0; 512]].concat());
        volume.write(0, &[2; 1024]);
        let left_open = volume.open();
        node.detach(&volume);
        assert!(left_open.read_exact_at(&mut [0; 512], DISK_BYTES / 2).is_err());
    }
    eventually("unsealed writes are gone", || node.list("cache/writable").is_empty());
}

#[test]
fn generations_of_writes_and_discards_match_a_flat_file() {
    const SECTORS: usize = 4096;
    let (node, mut random) = (Node::start(), StdRng::seed_from_u64(1));
    let (mut stacks, mut model) = (Stacks::default(), vec![0; SECTORS * 512]);
    for generation in 1..=10 {
        let volume = node.attach(&stacks);
        for step in 0..8 {
            let start = random.random_range(0..SECTORS - 700) * 512;
            let part = &mut model[start..][..random.random_range(1..700) * 512];
            if step % 3 == 2 {
                part.fill(0);
                discard(&volume, start as u64, part.len() as u64);
            } else {
                part.fill(generation * 8 + step);
                volume.write(start as u64, part);
            }
        }
        stacks = node.seal(&volume);
        assert!(volume.read(0, model.len()) == model, "generation {generation}");
        node.detach(&volume);
    }
    node.upload(&stacks).unwrap();
    let elsewhere = Node::with_store(node.store.clone());
    assert!(elsewhere.attach(&stacks).read(0, model.len()) == model);
}

#[test]
fn reads_and_partial_writes_wait_for_storage_to_come_back() {
    let origin = Node::start();
    let volume = origin.attach(&Stacks::default());
    volume.write(0, &vec![7; 2 << 20]);
    let stacks = origin.seal(&volume);
    origin.upload(&stacks).unwrap();
    let node = Node::with_store(origin.store.clone());
    let volume = node.attach(&stacks);

    node.store.down.store(true, SeqCst);
    let before = node.store.count("read");
    thread::scope(|scope| {
        scope.spawn(|| volume.write(1_000_000, b"!"));
        scope.spawn(|| assert_eq!(volume.read(1_500_000, 1), [7]));
        eventually("they have tried again", || node.store.count("read") > before + 4);
        node.store.down.store(false, SeqCst);
    });
    assert_eq!(volume.read(999_999, 3), [7, b'!', 7]);
}

#[test]
fn a_filesystem_made_on_a_blank_volume_is_sound_in_its_fork() {
    let run = |program: &str, arguments: &[&str], volume: &Volume| {
        let output = Command::new(program).args(arguments).arg(&volume.disk).output().unwrap();
        assert!(output.status.success(), "{program}: {output:?}");
    };
    let node = Node::start();
    let volume = node.attach(&Stacks::default());
    run("mke2fs", &["-qF", "-t", "ext4", "-O", "^has_journal"], &volume);
    volume.open().sync_all().unwrap();
    run("e2fsck", &["-fn"], &node.attach(&node.seal(&volume)));
}
