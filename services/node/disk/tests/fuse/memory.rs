use std::{
    fs::{self, File},
    num::NonZeroUsize,
    path::Path,
    slice,
};

use coppice_proto::internal::Stacks;
use nix::sys::{
    mman::{MapFlags, ProtFlags, mmap, munmap},
    statvfs::statvfs,
};

use crate::{common::*, snapshot};

/// Maps the file as a hypervisor does.
fn with_mapping<T>(path: &Path, action: impl FnOnce(&mut [u8]) -> T) -> T {
    let (file, length) = (File::open(path).unwrap(), MEMORY_BYTES as usize);
    let (size, access) =
        (NonZeroUsize::new(length).unwrap(), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
    // SAFETY: the mapping is new and private, its file never changes, and the slice ends before it.
    unsafe {
        let address = mmap(None, size, access, MapFlags::MAP_PRIVATE, file, 0).unwrap();
        let result = action(slice::from_raw_parts_mut(address.as_ptr().cast(), length));
        munmap(address, length).unwrap();
        result
    }
}

fn is_cached(memory: &mut [u8], page: u64) -> bool {
    let (address, mut flags) = (memory[(page * PAGE) as usize..].as_mut_ptr(), 0);
    // SAFETY: the address starts a mapped page, and one page takes one byte of answer.
    assert_eq!(unsafe { libc::mincore(address.cast(), PAGE as usize, &mut flags) }, 0);
    flags & 1 == 1
}

#[test]
fn diffs_from_tmpfs_and_disk_stack_in_order_and_a_page_of_zeros_is_a_change() {
    let node = Node::start();
    let volume = node.attach(&Stacks::default());
    assert_eq!(volume.memory, None);
    let older = node.diff("tmpfs", &[(0, 1), (1, 1), (2, 1), (2047, 1)]);
    let newer = node.diff("", &[(1, 0), (2, 2)]);
    let sealed = node.capture(&volume, &[&older, &newer], b"state").unwrap();
    assert_eq!((sealed.added_memory_bytes, sealed.added_disk_bytes), (6 * PAGE, 0));
    assert!(!older.exists() && !newer.exists());

    let stacks = sealed.stacks.unwrap();
    let check = |node: &Node| {
        let memory = fs::read(node.attach(&stacks).memory.unwrap()).unwrap();
        assert_eq!([0, 1, 2, 3, 2047].map(|page| memory[page * PAGE as usize]), [1, 0, 2, 0, 1]);
    };
    check(&node);
    node.upload(&stacks).unwrap();
    check(&Node::with_store(node.store.clone()));
}

#[test]
fn a_diff_leaves_tmpfs_while_its_layer_is_in_use() {
    let node = Node::start();
    let volume = node.attach(&snapshot(&node));
    eventually("tmpfs is empty", || {
        let tmpfs = statvfs(&node.path("tmpfs")).unwrap();
        tmpfs.blocks_free() == tmpfs.blocks()
    });
    crate::assert_is_snapshot(&volume);
}

#[test]
fn volumes_share_clean_pages_but_not_writes() {
    let node = Node::start();
    let stacks = snapshot(&node);
    let [first, second] = [(); 2].map(|()| node.attach(&stacks).memory.unwrap());
    assert_eq!(first, second);
    with_mapping(&first, |mine| {
        assert!(!is_cached(mine, 3));
        mine[3 * PAGE as usize] += 1;
        with_mapping(&second, |theirs| {
            assert!(is_cached(theirs, 3) && !is_cached(theirs, 1000));
            assert_eq!((mine[3 * PAGE as usize], theirs[3 * PAGE as usize]), (10, 9));
        });
    });
}

#[test]
fn a_memory_stack_is_still_warm_when_it_is_used_again() {
    let node = Node::start();
    let stacks = snapshot(&node);
    let first = node.attach(&stacks);
    crate::assert_is_snapshot(&first);
    node.detach(&first);
    assert!(with_mapping(&node.attach(&stacks).memory.unwrap(), |memory| is_cached(memory, 3)));
}

#[test]
fn what_one_restore_touched_is_read_ahead_for_the_first_of_its_next_snapshot() {
    let node = Node::start();
    let volume = node.attach(&snapshot(&node));
    let touched = 1000 * PAGE;
    with_mapping(volume.memory.as_ref().unwrap(), |memory| memory[touched as usize] += 1);
    let diff = node.diff("tmpfs", &[(1000, 1)]);
    let next = node.capture(&volume, &[&diff], b"state").unwrap().stacks.unwrap();

    let spans = node.attach(&next).read_first;
    assert!(spans.iter().any(|&(offset, bytes)| (offset..offset + bytes).contains(&touched)));
    assert!(spans.iter().map(|(_, bytes)| bytes).sum::<u64>() < MEMORY_BYTES / 4, "{spans:?}");
    assert_eq!(node.attach(&next).read_first, []);
}

#[test]
fn device_state_is_replaced_by_a_full_capture_and_left_by_a_disk_only_one() {
    let node = Node::start();
    let old = snapshot(&node);
    let volume = node.attach(&old);
    assert_eq!(node.seal(&volume), old);

    let state = Vec::from_iter((0..20_001).map(|number| (number / 5000) as u8));
    let new = node.capture(&volume, &[], &state).unwrap().stacks.unwrap();
    node.upload(&new).unwrap();
    assert_eq!(Node::with_store(node.store.clone()).attach(&new).device_state, state);
    assert_eq!(node.attach(&old).device_state, b"devices");
}
