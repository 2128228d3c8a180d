//! What the bucket holds, and what happens without it.

use std::{pin::pin, time::Duration};

use coppice_tests::{Cluster, Memory, Party, SandboxExt, eventually};
use tokio::time::timeout;

#[tokio::test]
async fn reads_wait_for_s3_and_snapshotd_and_deleting_everything_empties_the_bucket() {
    let mut cluster = Cluster::start();
    let client = cluster.client().await;
    let sandbox = client.create("base").await.unwrap();
    let memory = Memory::start(&sandbox).await;
    let mut snapshots = Vec::new();
    for word in ["one", "two", "three"] {
        memory.add(&sandbox, word).await;
        sandbox.sh(format!("echo {word} >> words; sync")).await;
        snapshots.push(sandbox.snapshot().await.unwrap().id);
    }

    // No guest has read these files, so the node has not got their blocks.
    for (party, files) in
        [(Party::S3, "/usr/bin/perl"), (Party::Snapshotd, "/usr/lib/*/libapt-pkg*")]
    {
        cluster.kill(party);
        let mut read = pin!(sandbox.sh(format!("cat {files} > /dev/null")));
        assert!(timeout(Duration::from_secs(2), &mut read).await.is_err(), "{files} was cached");
        cluster.start_again(party);
        read.await;
    }

    // Neither the oldest nor the newest goes first, and what is left stays whole.
    let (node, stored) = (cluster.node_of(&sandbox).await, cluster.layers().len());
    sandbox.pause().await.unwrap();
    sandbox.delete().await.unwrap();
    for gone in [&snapshots[2], "base", &snapshots[0]] {
        client.delete_snapshot(gone).await.unwrap();
    }
    eventually("some layers are collected", async || cluster.layers().len() < stored).await;
    cluster.wipe(node);
    let survivor = client.create(&snapshots[1]).await.unwrap();
    assert_eq!(memory.add(&survivor, "four").await, "one two four");
    assert_eq!(survivor.sh("sudo sysctl -q vm.drop_caches=3; cat words").await, "one\ntwo");

    survivor.child().await.pause().await.unwrap();
    client.delete_snapshot(&snapshots[1]).await.unwrap();
    for sandbox in client.list().await.unwrap() {
        client.sandbox(sandbox.id).delete().await.unwrap();
    }
    eventually("the bucket holds no layers", async || cluster.layers().is_empty()).await;
}
