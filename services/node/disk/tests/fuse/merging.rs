use std::{fs, sync::Mutex};

use coppice_proto::internal::{SealRequest, Stacks};

use crate::common::*;

const DEPTH: u64 = 70;

/// A detached, stored snapshot whose every layer changed a page of its own. The first is large.
fn deep(node: &Node) -> Stacks {
    let volume = node.attach(&Stacks::default());
    volume.write(0, &vec![1; 1 << 20]);
    let mut stacks = Stacks::default();
    for page in 0..DEPTH {
        volume.write(page * PAGE, &[page as u8; PAGE as usize]);
        let diff = node.diff("tmpfs", &[(page, page as u8), (page + 1, 0xff)]);
        let request = SealRequest {
            volume_id: volume.id.clone(),
            memory_diffs: vec![diff.display().to_string()],
            keep_layers: true,
            ..SealRequest::default()
        };
        stacks = node
            .runtime
            .block_on(node.client().seal(request))
            .unwrap()
            .into_inner()
            .stacks
            .unwrap();
    }
    assert_eq!((stacks.disk.len(), stacks.memory.len()), (DEPTH as usize, DEPTH as usize));
    node.upload(&stacks).unwrap();
    stacks
}

fn check(volume: &Volume) {
    let memory = fs::read(volume.memory.as_ref().unwrap()).unwrap();
    for page in 0..DEPTH {
        assert_eq!(
            [volume.read(page * PAGE, 1)[0], memory[(page * PAGE) as usize]],
            [page as u8; 2]
        );
    }
}

fn seal_until_merged(node: &Node, volume: &Volume) -> Stacks {
    let stacks = Mutex::default();
    eventually("both stacks are merged", || {
        let sealed = node.capture(volume, &[], b"").unwrap();
        assert_eq!(sealed.added_disk_bytes + sealed.added_memory_bytes, 0);
        let mut stacks = stacks.lock().unwrap();
        *stacks = sealed.stacks.unwrap();
        stacks.disk.len().max(stacks.memory.len()) < DEPTH as usize
    });
    stacks.into_inner().unwrap()
}

#[test]
fn a_deep_stack_is_merged_and_its_running_volume_needs_the_old_layers_no_more() {
    let origin = Node::start();
    let old = deep(&origin);
    let mut node = Node::with_store(origin.store.clone());
    // So small that the old layers' pieces cannot stay.
    node.cache_bytes = 1 << 20;
    node.restart();
    let volume = node.attach(&old);
    let new = seal_until_merged(&node, &volume);
    assert_eq!(new.disk[0], old.disk[0]);

    node.upload(&new).unwrap();
    node.store.layers.lock().retain(|id, _| layers(&new).contains(id));
    check(&volume);
    check(&Node::with_store(node.store.clone()).attach(&new));
}

#[test]
fn two_forks_never_take_the_same_merged_layer() {
    let node = Node::start();
    let old = deep(&node);
    let forks = [(); 2].map(|()| node.attach(&old));
    let [first, second] = forks.each_ref().map(|fork| layers(&seal_until_merged(&node, fork)));
    assert!(first.iter().all(|id| layers(&old).contains(id) || !second.contains(id)));
    forks.iter().for_each(check);
}
