//! Sandboxes that change nodes, and nodes that go away.

use coppice_client::{Reason, v1};
use coppice_tests::{Cluster, Memory, SandboxExt, assert_fails, eventually};

use crate::support::{impatient, until_nodes, vms_on};

#[tokio::test]
async fn a_paused_sandbox_resumes_on_the_other_node_after_its_own_and_its_disk_are_gone() {
    let mut cluster = Cluster::start();
    let client = cluster.client().await;
    let sandbox = client.create("base").await.unwrap();
    let memory = Memory::start(&sandbox).await;
    memory.add(&sandbox, "before").await;
    let digest = sandbox.sh("head -c 4M /dev/urandom > noise; sync; sha256sum noise").await;
    let first = cluster.node_of(&sandbox).await;
    sandbox.pause().await.unwrap();

    cluster.wipe(first);
    sandbox.resume().await.unwrap();
    assert_eq!(cluster.node_of(&sandbox).await, first.other());
    assert_eq!(memory.add(&sandbox, "after").await, "before after");
    assert_eq!(sandbox.sh("sudo sysctl -q vm.drop_caches=3; sha256sum noise").await, digest);

    let old_id = cluster.id(first);
    cluster.start_again(first);
    assert_ne!(cluster.id(first), old_id, "a node without its disk is a new node");
}

#[tokio::test]
async fn a_fork_spills_to_the_other_node_and_a_drain_moves_what_fits_and_stores_the_rest() {
    let mut cluster = Cluster::start_with(&[("node.max_sandboxes", "3")]);
    let client = cluster.client().await;
    let room = client.describe().await.unwrap().nodes[0].room;
    let parent = client.create("base").await.unwrap();
    let memory = Memory::start(&parent).await;
    memory.add(&parent, "inherited").await;
    let home = cluster.node_of(&parent).await;
    let checkpoint = parent.checkpoint().await.unwrap();

    let mut family = parent.children(room).await;
    family.push(parent);
    let mut at_home = 0;
    for member in &family {
        assert_eq!(memory.add(member, member.id()).await, format!("inherited {}", member.id()));
        at_home += u32::from(cluster.node_of(member).await == home);
    }
    assert_eq!(at_home, room, "the parent's node fills first, and one child spills");

    let drained = client.drain_node(&cluster.id(home)).await.unwrap();
    assert_eq!((drained.moved, drained.asleep), (room - 1, 1));
    eventually("the drained node runs nothing", async || vms_on(&cluster, home) == 0).await;
    cluster.wipe(home);

    // Deleting those that moved makes room for the one that sleeps.
    let mut by_sleep = Vec::new();
    for member in &family {
        by_sleep.push((member.info().await.unwrap().asleep, member));
    }
    by_sleep.sort_by_key(|&(asleep, _)| asleep);
    for (_, member) in by_sleep {
        assert_eq!(memory.add(member, "moved").await, format!("inherited {} moved", member.id()));
        assert_eq!(cluster.node_of(member).await, home.other());
        member.delete().await.unwrap();
    }
    let restored = client.create(&checkpoint.id).await.unwrap();
    assert_eq!(memory.add(&restored, "again").await, "inherited again");
}

#[tokio::test]
async fn a_sandbox_deleted_on_a_silent_node_stops_when_that_returns_and_its_neighbour_goes_on() {
    let mut cluster = Cluster::start();
    let client = cluster.client().await;
    let kept = client.create("base").await.unwrap();
    let memory = Memory::start(&kept).await;
    memory.add(&kept, "before").await;
    let (deleted, node) = (kept.child().await, cluster.node_of(&kept).await);
    assert_eq!((cluster.node_of(&deleted).await, vms_on(&cluster, node)), (node, 2));

    cluster.partition(node);
    until_nodes(&client, 1).await;
    let unreachable = async || {
        let outcome = impatient(&kept).exec("true").await;
        outcome.is_err_and(|error| error.reason() == Some(Reason::NodeUnreachable))
    };
    eventually("the node counts as unreachable", unreachable).await;
    deleted.delete().await.unwrap();
    assert_fails(deleted.info().await, Reason::SandboxNotFound);
    let elsewhere = client.create("base").await.unwrap();
    assert_eq!(cluster.node_of(&elsewhere).await, node.other());
    assert_eq!(vms_on(&cluster, node.other()), 1, "nothing is restarted elsewhere unasked");
    assert_eq!(vms_on(&cluster, node), 2);

    cluster.heal(node);
    eventually("the node stops the deleted sandbox", async || vms_on(&cluster, node) == 1).await;
    assert_eq!(memory.add(&kept, "after").await, "before after");
    assert_fails(deleted.exec("true").await, Reason::SandboxNotFound);
    until_nodes(&client, 2).await;

    // A node that stops cleanly leaves what it ran to the other.
    cluster.stop(node);
    assert_eq!(kept.info().await.unwrap().state(), v1::SandboxState::Paused);
    kept.resume().await.unwrap();
    assert_eq!(memory.add(&kept, "moved").await, "before after moved");
    assert_eq!(vms_on(&cluster, node.other()), 2);
}
