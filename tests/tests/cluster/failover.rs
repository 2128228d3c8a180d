//! The loss of a scheduler or a gateway.

use std::time::{Duration, Instant};

use coppice_client::{Client, Command, Reason, Sandbox, v1};
use coppice_tests::{Cluster, Memory, PATIENCE, Party, SandboxExt, assert_fails};
use futures::TryStreamExt;

const RECOVERY: Duration = Duration::from_secs(5);

#[tokio::test]
async fn killing_the_leader_or_a_gateway_ends_nothing_and_creates_work_within_five_seconds() {
    let mut cluster = Cluster::start();
    let [first, second] = Party::GATEWAYS;
    let (doomed, client) = (cluster.client_of(first).await, cluster.client().await);
    let sandbox = client.create("base").await.unwrap();
    let memory = Memory::start(&sandbox).await;
    let command =
        sandbox.spawn(Command::script("echo begun; cat").keep_stdin_open()).await.unwrap();
    let made = make_with_keys(&doomed, &sandbox).await;

    let leader = cluster.leader();
    let killed = Instant::now();
    cluster.kill(leader);
    creates_again(&client, &made[0], killed).await;
    assert_eq!(cluster.leader(), leader.other());
    assert_eq!(memory.add(&sandbox, "scheduler").await, "scheduler");

    // Whichever gateway the command's stream uses, it is killed under it.
    for gateway in [second, first] {
        let killed = Instant::now();
        cluster.kill(gateway);
        creates_again(&client, &made[0], killed).await;
        if gateway == second {
            cluster.start_again(gateway);
        }
    }
    assert_eq!(memory.add(&sandbox, "gateway").await, "scheduler gateway");
    let mut stdin = command.stdin();
    stdin.write("ended\n").await.unwrap();
    stdin.close().await.unwrap();
    assert_eq!(command.output().await.unwrap().stdout_text(), "begun\nended\n");

    // Neither the gateway nor the scheduler that first saw these keys is alive.
    assert_eq!(make_with_keys(&client, &sandbox).await, made);
    let other_arguments = v1::CreateRequest { template: made[0].clone(), ..keyed_create() };
    assert_fails(client.create_with(other_arguments).await, Reason::IdempotencyConflict);
    let states: Vec<_> = client.list().await.unwrap().iter().map(v1::Sandbox::state).collect();
    assert_eq!(states, [v1::SandboxState::Running; 3]);
}

/// Until a create is placed. Its guest's start under emulation is timed apart, and left out. It
/// starts from a snapshot, since a node that has not had `base` yet would first boot that.
async fn creates_again(client: &Client, snapshot: &str, killed: Instant) {
    let created = client.with_patience(PATIENCE).create(snapshot).await.unwrap();
    let (took, again) = (killed.elapsed(), Instant::now());
    let usual = client.create(snapshot).await.unwrap();
    let start = again.elapsed();
    assert!(took < RECOVERY + start, "a create took {took:?}, and the next {start:?}");
    created.delete().await.unwrap();
    usual.delete().await.unwrap();
}

fn keyed_create() -> v1::CreateRequest {
    v1::CreateRequest { idempotency_key: "create".into(), ..<_>::default() }
}

/// The ids of a snapshot, a new sandbox and a child.
async fn make_with_keys(client: &Client, source: &Sandbox) -> [String; 3] {
    let snapshot =
        v1::CreateSnapshotRequest { idempotency_key: "snapshot".into(), ..<_>::default() };
    let snapshot = client.sandbox(source.id()).snapshot_with(snapshot).await.unwrap();
    let created = client.create_with(keyed_create()).await.unwrap();
    let fork = v1::ForkRequest {
        source: Some(v1::fork_request::Source::SandboxId(source.id().into())),
        count: 1,
        idempotency_key: "fork".into(),
        ..<_>::default()
    };
    let child = client.fork(fork).await.unwrap().try_next().await.unwrap().unwrap();
    child.sh("true").await;
    [snapshot.id, created.id().into(), child.id().into()]
}
