//! etcd goes away, for longer than any lease.

use std::time::{Duration, Instant};

use coppice_client::{Reason, Sandbox, time, v1};
use coppice_tests::{Cluster, Memory, Party, SandboxExt, assert_fails, eventually};
use tokio::time::sleep;

use crate::support::{REGISTRATION_TTL, impatient, until_nodes, vms_on};

const LEASE_TTL: Duration = Duration::from_secs(4);

#[tokio::test]
async fn commands_go_on_through_an_etcd_outage_and_a_live_trainer_loses_nothing() {
    let mut cluster = Cluster::start();
    let client = cluster.client().await;
    let request = v1::AcquireLeaseRequest { ttl: Some(time::span(LEASE_TTL)), ..<_>::default() };
    let lease = client.lease_with(request).await.unwrap();
    let running = lease.create("base").await.unwrap();
    let memory = Memory::start(&running).await;
    memory.add(&running, "before").await;
    let (checkpoint, paused) = (running.checkpoint().await.unwrap(), running.child().await);
    paused.pause().await.unwrap();
    let mut routes = Vec::new();
    for gateway in Party::GATEWAYS {
        routes.push(impatient(&cluster.client_of(gateway).await.sandbox(running.id())));
    }

    // Killed, it refuses connections and keeps its leases.
    cluster.kill(Party::Etcd);
    run_commands_throughout(&routes).await;
    assert_fails(routes[0].client().create("base").await, Reason::Unavailable);
    cluster.start_again(Party::Etcd);
    until_nodes(&client, 2).await;

    // Cut off, it is silent and ends every registration.
    cluster.partition(Party::Etcd);
    run_commands_throughout(&routes).await;
    cluster.heal(Party::Etcd);
    until_nodes(&client, 2).await;

    run_commands_for(&routes, LEASE_TTL * 2).await;
    assert_eq!(lease.sandboxes().await.unwrap().len(), 2);
    paused.resume().await.unwrap();
    assert_eq!(memory.add(&paused, "after").await, "before after");
    assert_eq!(memory.add(&running, "after").await, "before after");
    running.rollback(&checkpoint.id).await.unwrap();
    assert_eq!(memory.add(&running, "again").await, "before again");

    // It still lapses once its trainer is gone.
    drop(lease);
    let nothing_remains = async || {
        client.list().await.unwrap().is_empty()
            && client.get_snapshot(&checkpoint.id).await.is_err()
            && [1, 2].map(|number| vms_on(&cluster, Party::Node(number))) == [0, 0]
    };
    eventually("nothing of the trainer remains", nothing_remains).await;
}

async fn run_commands_throughout(routes: &[Sandbox]) {
    run_commands_for(routes, REGISTRATION_TTL + LEASE_TTL).await;
}

async fn run_commands_for(routes: &[Sandbox], span: Duration) {
    let began = Instant::now();
    while began.elapsed() < span {
        for sandbox in routes {
            assert_eq!(sandbox.sh("echo here").await, "here");
        }
        sleep(Duration::from_millis(500)).await;
    }
}
