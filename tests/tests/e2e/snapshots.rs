use coppice_client::{Reason, v1};
use coppice_tests::{SandboxExt, Server, assert_fails, sandbox};

use crate::support::{FORGET_CACHE, Memory, boot_marker};

fn named(name: &str) -> v1::CreateSnapshotRequest {
    v1::CreateSnapshotRequest { name: name.into(), ..<_>::default() }
}

#[tokio::test]
async fn snapshots_are_listed_newest_first_until_they_are_deleted() {
    let sandbox = sandbox().await;
    let first = sandbox.snapshot().await.unwrap();
    let second = sandbox.snapshot().await.unwrap();
    assert_eq!((&*second.parent_id, &*second.sandbox_id), (&*first.id, sandbox.id()));
    let filter = v1::ListSnapshotsRequest { captures_only: true, page_size: 1, ..<_>::default() };
    let list = async || sandbox.tenant.list_snapshots_with(filter.clone()).await.unwrap();
    assert_eq!(list().await, [second.clone(), first.clone()]);
    sandbox.tenant.delete_snapshot(&first.id).await.unwrap();
    assert_eq!(list().await, [second]);
    assert_fails(sandbox.tenant.create(&first.id).await, Reason::SnapshotNotFound);
}

#[tokio::test]
async fn a_name_moves_to_the_newest_snapshot_that_took_it() {
    let sandbox = sandbox().await;
    let old = sandbox.snapshot_with(named("task")).await.unwrap();
    sandbox.sh("echo new > note").await;
    let new = sandbox.snapshot_with(named("task")).await.unwrap();
    assert_eq!(sandbox.tenant.get_snapshot("task").await.unwrap().id, new.id);
    assert_eq!(sandbox.tenant.get_snapshot(&old.id).await.unwrap().name, "");
    assert_eq!(sandbox.tenant.create("task").await.unwrap().sh("cat note").await, "new");
}

#[tokio::test]
async fn a_snapshot_works_after_its_ancestors_are_deleted() {
    let mut server = Server::start(&[]);
    let client = server.client().await;
    let sandbox = client.create("base").await.unwrap();
    let memory = Memory::start(&sandbox).await;
    let mut snapshots = Vec::new();
    for word in ["one", "two", "three"] {
        memory.add(&sandbox, word).await;
        sandbox.sh(format!("echo {word} > {word}; sync")).await;
        snapshots.push(sandbox.snapshot().await.unwrap().id);
    }
    sandbox.delete().await.unwrap();
    for ancestor in &snapshots[..2] {
        client.delete_snapshot(ancestor).await.unwrap();
    }
    // Nothing that is open or cached may hide a layer that went missing.
    server.restart();
    let heir = server.client().await.create(&snapshots[2]).await.unwrap();
    heir.client().delete_snapshot(&snapshots[2]).await.unwrap();
    assert_eq!(memory.add(&heir, "four").await, "one two three four");
    assert_eq!(heir.sh(format!("{FORGET_CACHE}; cat one two three")).await, "one\ntwo\nthree");
    heir.delete().await.unwrap();
}

#[tokio::test]
async fn a_paused_sandbox_can_be_snapshotted_and_stays_paused() {
    let sandbox = sandbox().await;
    let boot = boot_marker(&sandbox).await;
    sandbox.pause().await.unwrap();
    let snapshot = sandbox.snapshot().await.unwrap();
    assert_eq!(sandbox.info().await.unwrap().state(), v1::SandboxState::Paused);
    sandbox.delete().await.unwrap();
    assert_eq!(boot_marker(&sandbox.tenant.create(&snapshot.id).await.unwrap()).await, boot);
}

#[tokio::test]
async fn a_node_local_snapshot_says_so_and_restores() {
    let sandbox = sandbox().await;
    let boot = boot_marker(&sandbox).await;
    let request = v1::CreateSnapshotRequest { node_local: true, ..<_>::default() };
    let snapshot = sandbox.snapshot_with(request).await.unwrap();
    assert!(snapshot.node_local);
    sandbox.delete().await.unwrap();
    assert_eq!(boot_marker(&sandbox.tenant.create(&snapshot.id).await.unwrap()).await, boot);
}

#[tokio::test]
async fn a_disk_only_snapshot_has_the_files_alone_and_boots_at_another_size() {
    let source = sandbox().await;
    source.sh("sleep 600 & echo unsynced > note").await;
    let request = v1::CreateSnapshotRequest { disk_only: true, ..named("files") };
    let snapshot = source.snapshot_with(request).await.unwrap();
    assert!(snapshot.disk_only && snapshot.added_memory_bytes == 0);
    source.sh("echo thawed > note; sync; pgrep -x sleep").await;
    let resources = Some(v1::Resources { cpus: 2, memory_mib: 256, disk_mib: 0 });
    let request = v1::CreateRequest { template: "files".into(), resources, ..<_>::default() };
    let copy = source.tenant.create_with(request).await.unwrap();
    assert_eq!(copy.sh("cat note; nproc; ! pgrep -x sleep").await, "unsynced\n2");
}

#[tokio::test]
async fn the_fiftieth_layer_is_no_larger_than_the_second() {
    const DIRTIED: u64 = 10 << 20;
    let sandbox = sandbox().await;
    sandbox.sh("head -c 11M /dev/urandom > /dev/shm/seed").await;
    let node_local = v1::CreateSnapshotRequest { node_local: true, ..<_>::default() };
    let mut sizes = Vec::new();
    for round in 0..50 {
        // The ranges move, so a capture that was cumulative would grow. Each round's bytes are new.
        let range = format!("bs=10M count=1 skip={round} seek={}", round % 5);
        let flags = "iflag=skip_bytes,fullblock conv=notrunc";
        sandbox.sh(format!("dd if=/dev/shm/seed of=/dev/shm/dirty {range} {flags}")).await;
        let snapshot = sandbox.snapshot_with(node_local.clone()).await.unwrap();
        sizes.push(snapshot.added_memory_bytes + snapshot.added_disk_bytes);
    }
    assert!(sizes.iter().all(|&size| size >= DIRTIED), "{sizes:?}");
    assert!(sizes[49] * 10 <= sizes[1] * 12, "{sizes:?}");
    let digest = sandbox.sh("cksum /dev/shm/dirty").await;
    assert_eq!(sandbox.child().await.sh("cksum /dev/shm/dirty").await, digest);
}
