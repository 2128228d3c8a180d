//! Many sandbox lifecycles, over which no service may grow. `make test-soak` runs it.

mod usage;

use std::{
    io::{Write, stderr},
    time::Duration,
};

use coppice_client::Client;
use coppice_tests::{Cluster, SandboxExt, eventually, paths::chosen_number};
use futures::{StreamExt, stream};

use crate::usage::Sample;

const AT_ONCE: usize = 4;
const ROUNDS: u64 = 10;
/// Pools, caches and allocators fill in these.
const WARM_UP_ROUNDS: usize = 3;

#[tokio::test]
async fn memory_descriptors_and_disk_stay_flat() {
    let per_round = chosen_number("TEST_LIFECYCLES", 2000).div_ceil(ROUNDS);
    let cluster = Cluster::with_pools().unwatched();
    let (client, layers) = (cluster.client().await, cluster.layers());
    let mut samples = Vec::new();
    for round in 0..ROUNDS {
        let numbers = round * per_round..(round + 1) * per_round;
        let done = numbers.end;
        stream::iter(numbers).for_each_concurrent(AT_ONCE, |it| lifecycle(&client, it)).await;
        eventually("the layers are collected", async || cluster.layers() == layers).await;
        // Nodes evict once a second.
        tokio::time::sleep(Duration::from_secs(3)).await;
        let sample = Sample::take(&cluster);
        // Not `eprintln`, which libtest would hold back.
        let _ = writeln!(stderr(), "After {done} lifecycles, {sample}");
        samples.push(sample);
    }
    let (early, late) = (&samples[WARM_UP_ROUNDS - 1..][..2], &samples[samples.len() - 2..]);
    let growth = usage::growth(early, late);
    assert!(growth.is_empty(), "{}", growth.join("\n"));
}

/// Every call must succeed. Three in eight also capture the sandbox, each in another way.
async fn lifecycle(client: &Client, number: u64) {
    let (sandbox, note) = (client.create("base").await.unwrap(), number.to_string());
    sandbox.write_file("note", &note).await.unwrap();
    match number % 8 {
        0 => {
            sandbox.pause().await.unwrap();
            sandbox.resume().await.unwrap();
        }
        2 => {
            let child = sandbox.child().await;
            assert_eq!(child.sh("cat note").await, note);
            child.delete().await.unwrap();
        }
        4 => {
            let checkpoint = sandbox.checkpoint().await.unwrap();
            sandbox.rollback(&checkpoint.id).await.unwrap();
            client.delete_snapshot(&checkpoint.id).await.unwrap();
        }
        _ => {}
    }
    assert_eq!(sandbox.sh("sync note; cat note").await, note);
    sandbox.delete().await.unwrap();
}
